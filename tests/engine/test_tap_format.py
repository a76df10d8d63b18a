"""A journal that is written from docs/tap-format.md alone, and one from an earlier release."""

import ctypes
import json
import re
import struct

import pytest
import torch
import transformers
from gate import ROOT, TINY
from tpgate_tap import Tap
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

IDS = list(range(3, 23))
KEY = 4_294_967_000


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.bfloat16)


def forward(model):
    """Each module's tensors, as an engine that knows its own would have them."""
    seen, handles = {}, []

    def keep(path, module, *names):
        def hook(_, args, output):
            tensors = [
                args[0] if args else None,
                output[0] if isinstance(output, tuple) else output,
            ]
            seen.update(
                {(path, name): it[0] for name, it in zip(names, tensors, strict=True) if name}
            )

        handles.append(module.register_forward_hook(hook))

    for index, layer in enumerate(model.model.layers):
        for name, norm in [("self_attn", "input"), ("mlp", "post_attention")]:
            keep(f"layers.{index}.{name}", getattr(layer, f"{norm}_layernorm"), "residual", "input")
            keep(f"layers.{index}.{name}", getattr(layer, name), None, "result")
    keep("lm_head", model.model.norm, "residual", "input")
    with torch.no_grad():
        seen["lm_head", "result"] = model(torch.tensor([IDS])).logits[0, -1:]
    for handle in handles:
        handle.remove()
    return seen


@pytest.fixture
def sketch(gate):
    code = re.search(r"```cpp\n(.*?)```", (ROOT / "docs/tap-format.md").read_text(), re.S)[1]
    includes = "".join(f"#include <{name}>\n" for name in ("algorithm", "cmath", "cstdint"))
    compile_it = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", "sketch.so"]
    gate.command(compile_it, stdin=f'{includes}extern "C" {{ {code} }}').exits(0)
    function = ctypes.CDLL(str(gate.home / "sketch.so")).sketch
    function.argtypes = [ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p]

    def of(rows):
        rows, sketches = rows.float(), torch.empty(len(rows), 33)
        for row, out in zip(rows, sketches, strict=True):
            function(row.data_ptr(), len(row), KEY, out.data_ptr())
        return sketches

    return of


def write(folder, model, tensors, sketch, schema):
    layout, data = [], b""
    for (module, name), rows in tensors.items():
        is_sketched = sketch and name == "result"
        dtype = "sketch" if is_sketched else "bf16"
        layout.append({"module": module, "tensor": name, "dtype": dtype, "width": rows.shape[1]})
        data += (sketch(rows) if is_sketched else rows).view(torch.uint8).numpy().tobytes()
    closing = {"self_attn": "o_proj", "mlp": "down_proj"}
    blocks = {path: closing[path.split(".")[-1]] for path, _ in tensors if path != "lm_head"}
    widths = {at: model.model.get_submodule(f"{at}.{it}").in_features for at, it in blocks.items()}
    place = {"host": "h", "device": "cpu", "backend": "cpu", "collective": "none", "facts": {}}
    step = {"segments": [{"request": "a", "start": 0, "tokens": IDS}], "rows": len(IDS)}
    step |= {"logits": [len(IDS) - 1], "offset": 0, "digest": xxh3_64_hexdigest(data)}
    chosen = int(tensors["lm_head", "result"].argmax())
    records = {
        "hello": {"schema": schema, "run_id": "tap", "rank": 0, "world": 1, **place},
        "tap": {"key": KEY, "shards": {path: {"width": it} for path, it in widths.items()}},
        "model": {"setup": {"numerics": {"precision": "bf16", "exact": False}}},
        "request": {"name": "a", "prompt": IDS, "greedy": True},
        "layout": layout,
        "step": step,
        "sampled": {"request": "a", "start": len(IDS), "tokens": [chosen]},
    } | ({"ended": "a"} if schema == 4 else {})
    lines, seal = [json.dumps({key: value}).encode() for key, value in records.items()], 0
    for line in lines:
        seal = xxh3_64_intdigest(struct.pack("<QQ", seal, xxh3_64_intdigest(line)))
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"schema": schema, "id": "tap", "world": 1}))
    (folder / "rank-0.jsonl").write_bytes(b"\n".join([*lines, b'{"sealed":"%016x"}' % seal]))
    (folder / "rank-0.bin").write_bytes(data)


@pytest.mark.parametrize(("sketched", "schema"), [(False, 4), (True, 4), (True, 3)])
def test_the_documented_format_can_be_audited_and_compared(gate, model, sketch, sketched, schema):
    tensors, how = forward(model), sketch if sketched else None
    write(gate.home / "right", model, tensors, how, schema)
    assert "output" in gate.judged("audit", "right", "--model", TINY).exits(0).case["checks_run"]
    with Tap(model, gate.home / "tapped"):
        model(torch.tensor([IDS]))
    gate("diff", "right", "tapped").exits(0)

    tensors["layers.1.mlp", "result"] *= 1.02
    write(gate.home / "wrong", model, tensors, how, schema)
    gate.judged("audit", "wrong", "--model", TINY).blames("parity", [0], layer=1, op="mlp")


@pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/stored/*/tapped")), ids=lambda it: it.parent.name
)
def test_an_earlier_taps_journal_still_opens(gate, model, stored):
    # Ids 21 and 81 are nearly tied, and which of them is chosen depends on the processor.
    other = 81 if '"tokens":[21]' in (stored / "rank-0.jsonl").read_text() else 21
    prompt = torch.tensor([IDS[:8]])
    with Tap(model, gate.home / "new"):
        model.generate(prompt, max_new_tokens=3, do_sample=False, suppress_tokens=[other])
    assert "output" in gate.judged("diff", stored, "new").exits(0).case["checks_run"]
    done = gate("audit", stored, "--model", TINY)
    if (stored / "rank-0.bin").exists():
        done.exits(0)
    else:
        done.refuses("only sketches", "tpgate diff")


def test_recordings_in_version_3_are_judged_by_todays_rules(gate):
    def audit(name):
        stored = ROOT / "tests/stored/0.2.0-fd72b0f" / name
        return gate.judged("audit", stored, "--model", TINY).exits(0)

    # That tap did not record sampling settings.
    sampled = audit("tapped-sampled")
    assert "output" not in sampled.case["checks_run"] and "sampling settings" in sampled.stdout
    cut = audit("tapped-to-budget").verdict
    assert [case["verdict"] for case in cut["cases"]] == ["pass", "not_run"]
    assert cut["coverage"]["audited"] == 1
    assert all("collective" in it["checks_run"] for it in audit("tapped-vllm").verdict["cases"])
