"""The parts of `scripts/audit-matrix` in which vLLM runs a quantised SmolLM2."""

import shutil

import compiled
import engine
import made
import made_moe
import probing
import torch
import traffic
import transformers
from compress import compress, scheme
from gate import ROOT, SMOLLM2
from probing import checkpoint
from rows import check_offline, row
from server import WITH_FAULTS, serving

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

# Each is a layer, an operation and a rank whose partial is 5% too large, as its cache shows.
SITES = [(2, "mlp", 0), (7, "attention", 2), (14, "mlp", 1), (20, "attention", 0), (29, "mlp", 2)]
# Each has a preset of compressed-tensors, a family, the shim's variables and the engine's settings.
VARIANTS = {
    "static": ("FP8", "qwen3", {}, {}),
    "blocks": ("FP8_BLOCK", "qwen3", {"CPU_SHIM_HAS_POWERS_OF_TWO": "1"}, {}),
    "experts": (
        "FP8_BLOCK",
        "qwen3_moe",
        {"CPU_SHIM_QUANTIZES_QUERIES": "1"},
        {"kv_cache_dtype": "fp8"},
    ),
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


def record_cache(gate, tokenizer, count, env=None):
    model = smollm2(gate.home / "model", tokenizer, "fp8")
    recordings = [engine.varied(tokenizer, "clean", count, seed=29)]
    recordings.append(compiled.one_request(tokenizer, "one"))
    for layer, op, rank in SITES:
        fault = ["mlp" if op == "mlp" else "o_proj", rank, layer, 0.05]
        recordings.append(compiled.one_request(tokenizer, str(layer), fault))
    recordings += [engine.probe(tokenizer, name, it[0]) for name, it in WRONG_SCALES.items()]
    recordings = [engine.probe(tokenizer, "eager"), *map(engine.of_the_cache, recordings)]
    engine.record(gate.home, "V1", recordings, env, model=str(model), max_model_len=320)


def judge_cache(gate):
    for name in ("one", "clean"):
        check_offline(gate, f"vLLM, SmolLM2 in FP8, its cache, {name}", gate.home / f"cache-{name}")
    for layer, op, rank in SITES:
        done = gate.judged("audit", f"cache-{layer}").blames("parity", [rank], layer=layer, op=op)
        row("5%", *done.cause["message"].splitlines()[:3])
    for name in WRONG_SCALES:
        row(name, *gate.judged("audit", f"cache-{name}").exits(1).cause["message"].splitlines()[:3])


def cache(gate, tokenizer, _setting, count):
    record_cache(gate, tokenizer, count)
    judge_cache(gate)


def seeded(folder, kind):
    """Its widths are whole blocks of 128 on each of two ranks."""
    preset, family, _, _ = VARIANTS[kind]
    shape = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    if family == "qwen3_moe":
        made_moe.qwen3_moe(folder, moe_intermediate_size=256, **shape)
    else:
        made.create(folder, made.dense(family, 4, 2, **shape), torch.bfloat16)
    compress(folder, {"group_0": scheme(preset)})
    return str(folder)


def record_variant(gate, kind, count):
    _, family, env, how = VARIANTS[kind]
    model = seeded(gate.home / "model", kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    fault = ["expert_weights" if family == "qwen3_moe" else "mlp", 1, 2, 0.1]
    recordings = [
        engine.varied(tokenizer, "clean", count // 2),
        compiled.one_request(tokenizer, "wrong", fault),
    ]
    recordings += map(engine.of_the_cache, list(recordings))
    how = how | {"model": model, "tensor_parallel_size": 2, "max_model_len": 320}
    engine.record(gate.home, "V1", recordings, env, **how)


def judge_variant(gate, kind):
    op = "moe" if VARIANTS[kind][1] == "qwen3_moe" else "mlp"
    for prefix in ("", "cache-"):
        done = check_offline(gate, f"vLLM, {kind}, {prefix}clean", gate.home / f"{prefix}clean")
        assert ("judged by its KV cache" in done.stdout) == bool(prefix or op == "moe")
        gate.judged("audit", f"{prefix}wrong").blames("parity", [1], layer=2, op=op)


def variant(gate, _tokenizer, kind, count):
    record_variant(gate, kind, count)
    judge_variant(gate, kind)


def probed(gate, tokenizer, _setting, count):
    """One clean run for every 64 requests of `--requests`, and then some faults."""
    model = smollm2(gate.home / "model", tokenizer, "fp8")
    line = f"{WITH_FAULTS.replace(SMOLLM2, str(model))} --tensor-parallel-size 3 --enforce-eager"
    with serving(gate.home, "V1", line, settings=probing.SIZES) as server:
        for seed in range(count // 64):
            done = probing.probe(gate, server.url, "--world", 3, "--seed", seed, model=model)
            probing.report_clean(done, f"FP8, seed {seed}")
        for fault, place in [(["mlp", 1, 16, 1.0], {"layer": 16, "op": "mlp"})]:
            server.inject(*fault)
            done = probing.probe(gate, server.url, "--world", 3, "--seed", 0, model=model)
            row(*fault, done.blames("parity", [1], **place).cause["message"], done.seconds)


def long(gate, tokenizer, kind, _count):
    """Over many tokens, the bounds on means are at their narrowest."""
    model = smollm2(gate.home / "model", tokenizer, kind)
    text = tokenizer.encode((engine.HERE / "prose.txt").read_text() + PASSAGES.read_text())
    recording = {"name": "long", "batches": [[engine.greedy((8 * text)[:8000], 16)]]}
    sizes = {"max_model_len": 8192, "max_num_batched_tokens": 512}
    engine.record(gate.home, "V1", [recording], model=str(model), **sizes)
    check_offline(gate, f"vLLM, SmolLM2 in {kind.upper()}, one long prompt", gate.home / "long")


PARTS = {f"quantized-{kind}": (part, kind) for kind in ("fp8", "w4a16")}
PARTS |= {f"quantized-{kind}": (variant, kind) for kind in VARIANTS}
PARTS |= {"quantized-long": (long, "fp8"), "quantized-cache": (cache, None)}
PARTS |= {"quantized-probe": (probed, None)}
