"""The parts of `scripts/audit-matrix` with sliding windows, sinks and latent attention."""

import os
import sys

import compiled
import engine
import made
import made_families
import torch
import transformers
from probing import probe, report_clean, worst
from rows import check_offline, row
from server import serving
from spread import both_kinds, named

GPT2 = "openai-community/gpt2"
WINDOW = 40
SIZES = dict(hidden_size=128, head_dim=32, intermediate_size=256, max_position_embeddings=2048)
SLIDING = dict(SIZES, sliding_window=WINDOW)
EXPERTS = dict(moe_intermediate_size=64, n_routed_experts=16, num_experts_per_tok=4)
# vLLM has latent attention on a CPU in DeepSeek's own sizes alone, and gpt-oss with its own limit.
LATENT = dict(kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, mscale=1.0, mscale_all_dim=1.0)
LATENT |= dict(head_dim=64, rope_parameters=dict(YARN, original_max_position_embeddings=256))
PUBLISHED = dict(scoring_func="sigmoid", topk_method="noaux_tc")
OPTIONS = {
    "mistral": SLIDING,
    "gemma3": SLIDING | dict(num_hidden_layers=4),
    "gpt_oss": SLIDING | dict(swiglu_limit=7.0, max_position_embeddings=131072),
    "deepseek_v3": SIZES | EXPERTS | LATENT | PUBLISHED,
    "glm4_moe": SIZES | EXPERTS,
}
IDS = torch.randint(1, 256, [200], generator=torch.Generator().manual_seed(0)).tolist()


def create(gate, name):
    if name == "mixtral":
        made.create(model := gate.home / "model", made.dense(name, 4, 2, **SIZES))
        return model
    getattr(made_families, name)(model := gate.home / "model", **OPTIONS[name])
    return model


def faulty(name, *fault):
    return {"name": name, "batches": [[engine.greedy(IDS)]], "fault": list(fault)}


def record(gate, setting, count):
    name, is_compiled = setting
    tokenizer = transformers.AutoTokenizer.from_pretrained(model := create(gate, name))
    # The later requests of the second find a prefix in the cache that is longer than the window.
    hits = {"name": "hits", "batches": [[engine.greedy(IDS[:end], 50)] for end in (150, 200, 110)]}
    recordings = [engine.varied(tokenizer, "clean", count // 4), hits]
    recordings.append(faulty("partial", "weight", 1, [1, "attention"], 0.05))
    if "sliding_window" in OPTIONS[name] and not is_compiled:
        recordings.append(faulty("window", "window", None, 0, 1))
    how = {"model": str(model), "tensor_parallel_size": 2, "max_model_len": 1024}
    if is_compiled:
        engine.record(gate.home, "V1", recordings, compiled.compiling(), enforce_eager=False, **how)
    else:
        engine.record(gate.home, "V1", both_kinds(recordings), **how)


def judge(gate, setting):
    name, is_compiled = setting
    for kind in [""] if is_compiled else ["", "cache-"]:
        for clean in (f"{kind}clean", f"{kind}hits"):
            check_offline(gate, f"vLLM, {name}, {clean}", gate.home / clean)
        # After Gemma's norm, more of one of two partials is the same as less of the other.
        ranks = [0, 1] if name == "gemma3" and (kind or is_compiled) else [1]
        named(gate, f"{kind}partial", "parity", ranks, layer=1, op="attention")
    if (gate.home / "window").exists():
        cause = named(gate, "window", "parity", [0, 1], layer=0, op="attention")
        assert f"a sliding window of {WINDOW + 1} tokens" in cause["message"]
        cause = named(gate, "cache-window", "parity", [0, 1], layer=0)
        assert f"a sliding window of {WINDOW + 1} tokens" in cause["message"]


def audited(gate, _tokenizer, setting, count):
    record(gate, setting, count)
    judge(gate, setting)


def probed(gate, _tokenizer, name, count):
    model, os.environ["PYTHON"] = create(gate, name), sys.executable
    line = f"VLLM_SERVER_DEV_MODE=1 vllm serve {model} --worker-extension-cls worker_faults.Faults"
    line += " --enforce-eager --dtype bfloat16 --tensor-parallel-size 2"
    with serving(gate.home / "server", "V1", line, settings={"max_model_len": 2048}) as server:
        for seed in range(count // 25):
            done = probe(gate, server.url, "--world", 2, "--seed", seed, model=model)
            report_clean(done, f"probe, {name}, seed {seed}")
        # tpgate does not implement Mixtral, and finds only a large fault in it.
        size = 0.1 if name in OPTIONS else 1.0
        faults = [("weight", 1, [1, "attention"], size), ("window", None, None, 1)]
        for fault in faults[: 1 + (name in ("mistral", "gemma3"))]:
            server.inject(*fault)
            done = probe(gate, server.url, "--world", 2, "--seed", 1, model=model).exits(1)
            row(f"probe, {name}, {fault[0]}", " ".join(done.cause["message"].splitlines()))
            assert done.verdict["blamed_ranks"] in ([], [0, 1] if name == "gemma3" else [1])
            assert fault[0] != "window" or f"window of {WINDOW + 1}" in done.cause["message"]


def gpt2(gate, _tokenizer, setting, count):
    """tpgate does not implement GPT-2, so the reference is transformers."""
    (dtype, ranks), os.environ["PYTHON"] = setting, sys.executable
    line = f"VLLM_SERVER_DEV_MODE=1 vllm serve {GPT2} --worker-extension-cls worker_faults.Faults"
    line += f" --enforce-eager --dtype {dtype} --tensor-parallel-size {ranks}"
    threads = {"THREADS_PER_RANK": str(2 // ranks)}
    settings = {"max_model_len": 1024, "max_num_batched_tokens": 512}
    with serving(gate.home, "V1", line, settings=settings, **threads) as server:
        for seed in range(count // 40):
            done = probe(gate, server.url, "--seed", seed, model=GPT2)
            report_clean(done, f"GPT-2 in {dtype}, seed {seed}")
        for fault in [(1, False), (6, False), (9, True)]:
            server.inject("gpt2_layer", None, fault, 0.05)
            done = probe(gate, server.url, "--seed", 1, model=GPT2)
            row(f"GPT-2 in {dtype}, {fault}", f"exit {done.code}", worst(done), done.seconds)
            assert fault[1] or done.exits(1).cause["check"] == "parity"


PARTS = {"gpt2": (gpt2, ("bfloat16", 2)), "gpt2-fp32": (gpt2, ("float32", 1))}
PARTS |= {f"family-{name}": (audited, (name, False)) for name in OPTIONS}
PARTS |= {f"family-{name}-compiled": (audited, (name, True)) for name in OPTIONS}
PARTS |= {f"family-{name}-probe": (probed, name) for name in [*OPTIONS, "mixtral"]}
