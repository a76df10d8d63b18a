"""Whole verdicts on the CUDA back end, with doubles in place of NVIDIA's libraries."""

import re
import shutil

import pytest
import torch
from gate import ROOT
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

PROMPT = "Nineteen tokens: 19"


def case(models, name="tiny", prompt=PROMPT, backend="cuda"):
    return [
        "--backend",
        backend,
        "--model",
        models / name,
        "--prompt",
        prompt,
        "--max-new-tokens",
        3,
    ]


def logits(done):
    return load_file(done.exits(0).folder / "prompt.logits.safetensors")["logits"]


@pytest.mark.long
def test_four_ranks_pass_the_built_in_suite_on_a_gpu_each(gate, host):
    cases = ["--case", "chat", "--case", "sampled"]
    done = gate.judged(*cases, ranks=4, env=host(checked=0)).exits(0)
    assert (done.verdict["backend"], done.verdict["collective"]) == ("cuda", "nccl")
    assert all("output" in case["checks_run"] for case in done.verdict["cases"])
    receipts = set(re.findall(r"rank=(\d) world=4 host=\S+ device=(\S+)", done.stderr))
    assert receipts == {(str(n), f"GPU-a{n}112233-4455-6677-8899-aabbccddeeff") for n in range(4)}
    first, *others = host.calls("all-reduce")
    assert len(first) > 100 and others == [first] * 3


@pytest.mark.parametrize(
    ("model", "precision", "ranks", "chunk"),
    [
        ("tiny", "fp32", 4, 7),
        ("tiny", "bf16", 3, 64),
        ("hybrid", "fp32", 4, 2),
        ("hybrid", "fp16", 2, 7),
        ("wide", "fp32", 2, 64),
        ("wider", "fp32", 1, 7),
    ],
)
def test_a_cpu_reference_accepts_every_partial_and_gets_the_same_logits(
    gate, host, models, model, precision, ranks, chunk
):
    flags = ["--precision", precision, "--chunk", chunk, "--save-logits"]
    on_gpu = gate.judged(
        *case(models, model), *flags, "--reference", "cpu", ranks=ranks, env=host()
    )
    ours, theirs = logits(on_gpu), logits(gate.judged(*case(models, model, backend="cpu"), *flags))
    assert "parity" in on_gpu.case["checks_run"]
    bound = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 3e-2}[precision]
    assert ((ours - theirs) ** 2).sum() ** 0.5 <= bound * (theirs**2).sum() ** 0.5


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "precision"),
    [("tiny", "bf16"), pytest.param("hybrid", "fp32", marks=pytest.mark.long)],
)
def test_exact_logits_depend_on_neither_the_world_nor_the_chunk(
    gate, host, models, model, precision
):
    # Long enough for two segments of keys, and for a chunk that attention takes in two batches.
    flags = [
        *case(models, model, " ".join(map(str, range(100)))),
        "--exact",
        "--precision",
        precision,
    ]
    digests = set()
    for ranks, chunk in [(1, 300), (2, 1), (3, 7), (4, 64)]:
        done = gate.judged(*flags, "--chunk", chunk, ranks=ranks, env=host(checked=int(ranks == 1)))
        digests.add(done.exits(0).case["logits_digest"])
        assert not any(host.calls("gemm"))
        assert all(any(call.endswith("i64") for call in rank) for rank in host.calls("all-reduce"))
    assert len(digests) == 1


def test_without_exact_the_logits_on_the_doubles_depend_on_the_world(gate, host, models):
    flags = [*case(models), "--precision", "fp32"]
    runs = [gate.judged(*flags, ranks=ranks, env=host(checked=0)).exits(0) for ranks in (1, 2)]
    assert runs[0].case["logits_digest"] != runs[1].case["logits_digest"]


def test_only_summaries_come_back_from_the_gpu(gate, host, models):
    gate.judged(*case(models), "--skip", "weights,parity", env=host(checked=0)).exits(0)
    (calls,) = host.calls("download", "launch")
    # The link check reads whole buffers, before the model picks its first row.
    sizes = [int(c.split()[1]) for c in calls[calls.index("launch pick_rows") :] if "download" in c]
    summary, row_of_logits = 80, 4 * 263
    summaries = [size // summary for size in sizes if size not in (4, row_of_logits)]
    assert all(size in (4, row_of_logits) or size % summary == 0 for size in sizes)
    # One copy has the window: a partial and a result at five sites and the head, and the trace of
    # the results and of the four layers' partials.
    tokens = len(PROMPT) + 2
    assert [count for count in summaries if count > 1] == [3 * (5 * tokens + 3) + 4 * tokens]


@pytest.mark.parametrize(
    ("model", "fault", "flags", "check", "place"),
    [
        ("tiny", "scale:rank=2,layer=1,op=mlp,by=1.05", [], "parity", {"layer": 1, "op": "mlp"}),
        ("tiny", "scale:rank=2,layer=0,op=mlp", ["--reference", "cpu"], "parity", {"layer": 0}),
        ("tiny", "ulp:rank=2,layer=1,op=attention", ["--exact"], "parity", {"op": "attention"}),
        ("tiny", "nan:rank=2,layer=0,op=mlp,chunk=2", [], "parity", {"chunk": 2}),
        ("tiny", "zero_kv:rank=2,layer=1,chunk=1", [], "parity", {"chunk": 1}),
        ("tiny", "flip_bit:rank=2", [], "weights", {}),
        ("tiny", "wrong_element:rank=2", [], "collective", {}),
        ("hybrid", "drop_state:rank=2,chunk=1", [], "parity", {"op": "deltanet"}),
    ],
)
def test_a_fault_is_blamed_as_it_is_on_the_cpu(
    gate, host, models, model, fault, flags, check, place
):
    words = [*case(models, model), "--chunk", 7, "--inject", fault, *flags]
    gate.judged(*words, ranks=4, env=host(checked=0)).blames(check, [2], **place)


def test_a_sum_beyond_fixed_point_is_an_error(gate, host, models, tmp_path):
    shutil.copytree(models / "tiny", tmp_path / "loud")
    (path,) = (tmp_path / "loud").glob("*.safetensors")
    tensors = load_file(path)
    tensors["model.layers.1.mlp.down_proj.weight"] = (
        tensors["model.layers.1.mlp.down_proj.weight"] * 1e9
    )
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    done = gate.judged(*case(tmp_path, "loud"), "--exact", env=host(checked=0)).exits(1)
    assert done.cause["check"] == "runtime" and "fixed point" in done.cause["message"]


@pytest.mark.parametrize(("model", "op"), [("tiny", "attention"), ("hybrid", "deltanet")])
def test_replay_on_the_gpu_finds_the_injected_fault_again(gate, host, models, model, op):
    words = [*case(models, model), "--chunk", 7, "--inject", f"scale:rank=1,op={op},chunk=1"]
    run = gate.judged(*words, ranks=3, env=host(checked=0)).blames("parity", [1], op=op)
    again = gate("replay", run.folder, "--rank", 1, env=host()).exits(1)
    assert "on GPU-a0" in again.stdout and "the fault reproduces" in again.stdout
    assert "no difference" in gate("replay", run.folder, "--rank", 0, env=host()).exits(0).stdout


def test_a_gpu_that_computes_wrongly_is_caught_and_replay_clears_the_code(gate, host, models):
    words = [*case(models), "--precision", "bf16"]
    ranks = [(["-x", f"DOUBLE_GEMM_SKEW={5 * (rank == 1)}"], words) for rank in range(3)]
    run = gate.apart(*ranks, env=host(checked=0)).blames("parity", [1], layer=0, op="attention")
    again = gate("replay", run.folder, "--rank", 1, env=host(checked=0)).exits(1)
    assert "does not reproduce" in again.stdout


def test_only_a_cpu_reference_catches_a_fault_common_to_all_gpus(gate, host, models):
    words = [*case(models), "--precision", "bf16"]
    gate.judged(*words, ranks=2, env=host(checked=0, gemm_skew=5)).exits(0)
    done = gate.judged(*words, "--reference", "cpu", ranks=2, env=host(checked=0, gemm_skew=5))
    done.blames("parity", [0, 1], layer=0)


def test_an_audit_uses_the_gpu_and_finds_the_same_fault(gate, host, models, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tap")
    from tpgate_tap import Tap

    model = AutoModelForCausalLM.from_pretrained(models / "hybrid", dtype=torch.bfloat16)
    for name in ("right", "wrong"):
        with Tap(model, gate.home / name):
            model.generate(torch.arange(3, 12)[None], max_new_tokens=3, do_sample=False)
        model.model.layers[1].self_attn.v_proj.weight.data *= 1.2
    assert "on the cuda back end" in gate("audit", "right", env=host()).exits(0).stderr
    gate.judged("audit", "wrong", env=host()).blames("parity", [0], layer=1, op="attention")
