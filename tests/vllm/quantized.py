"""The parts of `scripts/audit-matrix` in which vLLM runs a quantised SmolLM2."""

import shutil

import engine
import made
import torch
import traffic
import transformers
from compress import compress, scheme
from gate import ROOT
from probing import checkpoint
from rows import check_offline, row

PASSAGES = ROOT / "crates/probe/src/passages.txt"
FP8_CACHE = dict(num_bits=8, type="float", strategy="tensor", symmetric=True, dynamic=False)
# Each has the arguments of `Faults.inject`, the operation to be named, and words of its cause.
FAULTS = {
    "mlp": (["mlp", 1, 14, 0.02], "mlp", ""),
    "o_proj": (["o_proj", 2, 7, 0.02], "attention", ""),
}
WRONG_SCALES = {
    "partial": (["mlp", 0, 20, 1.0], "mlp", "all of it is"),
    "input": (["input_scale", 1, 9, 1.0], "mlp", "quantised activations is 2 times"),
    "keys": (["key_scale", 2, 12, 1.0], "attention", "quantised keys is 2 times"),
    "values": (["value_scale", 0, 5, 1.0], "attention", "times what it should be"),
}


def add_cache_scales(folder, tokenizer):
    """Each layer's scales are those of its largest key and value in some text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    ids = tokenizer(" ".join(traffic.SENTENCES), return_tensors="pt").input_ids
    scales = {
        f"model.layers.{at}.self_attn.{name}": (it.abs().max() / 448).bfloat16().view(1)
        for at, layer in enumerate(model(ids, use_cache=True).cache.layers)
        for name, it in [("k_scale", layer.keys), ("v_scale", layer.values)]
    }
    made.edit_tensors(folder, lambda tensors: tensors.update(scales))
    made.edit_json(
        folder / "config.json",
        lambda it: it["quantization_config"].update(kv_cache_scheme=FP8_CACHE),
    )


def smollm2(folder, tokenizer, kind):
    """The groups of 64 divide each rank's 192 and 512 columns."""
    shutil.copytree(checkpoint(), folder, ignore=shutil.ignore_patterns("onnx", "runs"))
    own = scheme("FP8_DYNAMIC") if kind == "fp8" else scheme("W4A16", group_size=64)
    compress(folder, {"group_0": own})
    if kind == "fp8":
        add_cache_scales(folder, tokenizer)
    return folder


def faults_of(kind):
    return FAULTS | WRONG_SCALES if kind == "fp8" else FAULTS


def record(gate, tokenizer, kind, count):
    model = smollm2(gate.home / "model", tokenizer, kind)
    recordings = [engine.varied(tokenizer, "clean", count, seed=29)]
    recordings += [engine.probe(tokenizer, name, it[0]) for name, it in faults_of(kind).items()]
    engine.record(gate.home, "V1", recordings, model=str(model))


def judge(gate, kind):
    done = check_offline(gate, f"vLLM, SmolLM2 in {kind.upper()}", gate.home / "clean")
    assert ("the KV cache was in FP8" in done.stdout) == (kind == "fp8"), done.stdout
    for name, ((_, rank, layer, _), op, words) in faults_of(kind).items():
        cause = gate.judged("audit", name).blames("parity", [rank], layer=layer, op=op).cause
        assert words in cause["message"], cause
        row(kind, name, " ".join(cause["message"].splitlines()))


def part(gate, tokenizer, kind, count):
    record(gate, tokenizer, kind, count)
    judge(gate, kind)


def long(gate, tokenizer, kind, _count):
    """Over many tokens, the bounds on means are at their narrowest."""
    model = smollm2(gate.home / "model", tokenizer, kind)
    text = tokenizer.encode((engine.HERE / "prose.txt").read_text() + PASSAGES.read_text())
    recording = {"name": "long", "batches": [[engine.greedy((8 * text)[:8000], 16)]]}
    sizes = {"max_model_len": 8192, "max_num_batched_tokens": 512}
    engine.record(gate.home, "V1", [recording], model=str(model), **sizes)
    check_offline(gate, f"vLLM, SmolLM2 in {kind.upper()}, one long prompt", gate.home / "long")


PARTS = {f"quantized-{kind}": (part, kind) for kind in ("fp8", "w4a16")}
PARTS |= {"quantized-long": (long, "fp8")}
