"""The parts of `scripts/audit-matrix` in which vLLM is compiled by Inductor, and only its cache is
recorded."""

import json
import statistics
from pathlib import Path

import engine
import made
import transformers
from gate import GRANITE, ROOT, SMOLLM2
from rows import check_offline, row
from server import following, serving

SHIPPED = {"enforce_eager": False, "max_model_len": 320, "max_num_batched_tokens": 256}
# Each is a layer and a block, with the rank whose partial is wrong there.
SITES = [(2, "mlp", 0), (7, "attention", 2), (14, "mlp", 1), (20, "attention", 0), (29, "mlp", 2)]
ALONE = SHIPPED | {"tensor_parallel_size": 1}
SMALLER = [0.007, 0.005, 0.004]
ROUNDS = 5


def compiling(how="1"):
    """vLLM keeps what it has compiled, and cannot tell that the tests have changed its layers."""
    return {"COMPILED": how, "VLLM_CACHE_ROOT": str(ROOT / "target/vllm" / how.replace(" ", "-"))}


def text_of(tokenizer, count=256, start=0):
    return tokenizer.encode((Path(__file__).parent / "prose.txt").read_text())[start:][:count]


def one_request(tokenizer, name, fault=None):
    return {"name": name, "batches": [[engine.greedy(text_of(tokenizer), 1)]], "fault": fault}


def twenty(tokenizer, name, fault=None):
    prompts = [text_of(tokenizer, 12, 13 * at) for at in range(20)]
    return {"name": name, "batches": [[engine.greedy(it, 16) for it in prompts]], "fault": fault}


def ladder(tokenizer, kind, site, sizes):
    layer, op, rank = site
    where = layer if op == "moe" else [layer, op]
    return [one_request(tokenizer, f"{kind}-{layer}-{it}", [kind, rank, where, it]) for it in sizes]


def report_ladder(gate, kind, site, sizes):
    """The first size must be named. A smaller one may pass, but must not blame anything else."""
    layer, op, rank = site
    named = []
    for size in sizes:
        done = gate.judged("audit", f"{kind}-{layer}-{size}")
        if done.code != 0 or not named:
            done.blames("parity", [rank], layer=layer, op=op)
            named.append(size)
    row(kind, f"layer {layer} {op}", f"rank {rank}", f"smallest named {min(named)}")


def late_fault(tokenizer, budget):
    """Ten budgets' worth of traffic, and then one request under a fault."""
    batches = [[engine.greedy(list(range(at, at + 250)), 1)] for at in range(99, 99 + budget // 25)]
    batches += [{"fault": ["weight", 1, [14, "mlp"], 0.01]}, *one_request(tokenizer, "")["batches"]]
    options = {"env": {"TPGATE_TAP_MAX_TOKENS": str(budget)}}
    return {"name": "late", "batches": batches, "options": options}


def record_faults(gate, tokenizer):
    recordings = [one_request(tokenizer, "clean"), twenty(tokenizer, "twenty")]
    for site in SITES:
        recordings += ladder(tokenizer, "weight", site, [0.01])
        recordings += ladder(tokenizer, "compiled", site, [0.01, *SMALLER])
    recordings += [
        one_request(tokenizer, "dropped", ["compiled_row", 1, [14, "mlp"], 100]),
        twenty(tokenizer, "decode", ["compiled_in_decode", 2, [10, "mlp"], 0.02]),
        late_fault(tokenizer, 1000),
    ]
    recordings += [one_request(tokenizer, it, engine.FAULTS[it][0]) for it in ("rope_base", "head")]
    for name in ("corrupt_prefix", "swapped_caches", "stale_slot"):
        recordings.append(engine.probe(tokenizer, name, engine.FAULTS[name][0]))
    engine.record(gate.home, "V1", recordings, compiling("with factors"), **SHIPPED)


def judge_faults(gate):
    for name in ("clean", "twenty"):
        check_offline(gate, f"compiled, {name}", gate.home / name)
    for site in SITES:
        report_ladder(gate, "weight", site, [0.01])
        report_ladder(gate, "compiled", site, [0.01, *SMALLER])
    places = {
        "dropped": ([1], {"layer": 14, "op": "mlp", "token_index": 100}),
        "decode": ([2], {"layer": 10, "op": "mlp"}),
        "late": ([1], {"layer": 14, "op": "mlp"}),
        "rope_base": ([0, 1, 2], {"layer": 0, "op": "attention"}),
        "head": ([1], {"op": "logits"}),
        "corrupt_prefix": ([0], {"layer": 12, "op": "attention"}),
        "swapped_caches": ([0, 1, 2], {"layer": 0, "op": "attention"}),
        "stale_slot": ([1], {"layer": 0, "op": "attention", "token_index": 6}),
    }
    for name, (ranks, place) in places.items():
        done = gate.judged("audit", name).blames("parity", ranks, **place)
        row(name, *done.cause["message"].splitlines()[:2])


def faults(gate, tokenizer, _setting, _count):
    record_faults(gate, tokenizer)
    judge_faults(gate)


def attention(gate, tokenizer, _setting, _count):
    """1% on each layer's attention in turn. Those partials are smaller than an MLP's, so harder."""
    sites = [(layer, "attention", rank) for layer in range(30) for rank in range(3)]
    faults = [["compiled", rank, [layer, op], 0.01] for layer, op, rank in sites]
    recordings = [one_request(tokenizer, str(at), fault) for at, fault in enumerate(faults)]
    engine.record(gate.home, "V1", recordings, compiling("with factors"), **SHIPPED)
    missed = []
    for at, (layer, op, rank) in enumerate(sites):
        if (done := gate.judged("audit", str(at))).code == 0:
            missed.append((layer, rank))
        else:
            done.blames("parity", [rank], layer=layer, op=op)
    row("1% on attention", f"{len(sites) - len(missed)} of {len(sites)} named", f"missed {missed}")


def code_in(cache):
    """Inductor names each kernel, and the code that calls them, by a hash of its source."""
    code = [
        sorted(it.name for it in cache.rglob(f"inductor_cache/*/*.{kind}"))
        for kind in ("cpp", "py")
    ]
    assert all(code)
    return code


def unchanged(gate, tokenizer, _setting, count):
    """Two engines compile from nothing, one with the tap and one without, and answer alike."""
    recording = engine.varied(tokenizer, "varied", count)
    for seed, request in enumerate(recording["batches"][0]):
        request |= {"seed": seed, "logprobs": 0}
    seen = []
    for name, tap in [("tapped", {}), ("plain", {"TPGATE_TAP": ""})]:
        home = gate.home / name
        env = compiling() | tap | {"VLLM_CACHE_ROOT": str(home / "cache")}
        # In one process with its client, the engine makes the same batches every time.
        env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        engine.record(home, "V1", [recording], env, **SHIPPED)
        seen.append((engine.client_saw(home / "varied")["answers"], code_in(home / "cache")))
    assert seen[0] == seen[1] and not (gate.home / "plain/varied").exists()
    row("with and without the tap", f"{len(seen[0][1][0])} kernels", "the same logprobs")
    check_offline(gate, "compiled, offline", gate.home / "tapped/varied")


def served(gate, tokenizer, _setting, count):
    line = f"TPGATE_TAP=run vllm serve {SMOLLM2} --tensor-parallel-size 3"
    with (
        serving(gate.home, "V1", line, **compiling()) as server,
        following(gate, "run", "--show-text") as audit,
    ):
        answers = server.send(engine.varied(tokenizer, "", count, 2)["batches"][0])
        server.stop()
        done = audit.stop()
    assert done.exits(0).verdict["coverage"] == {"requests": count, "audited": count}
    # Only the latest cases are listed.
    listed = [
        {"prompt": it["prompt_token_ids"], "tokens": it["token_ids"]}
        for it in done.verdict["cases"]
    ]
    assert len(listed) == min(count, 100) and all(it in answers for it in listed)
    row("compiled, served and followed", f"{count} requests", "no alarm")


def seeded_hybrid(folder):
    """Eight layers, of which two have attention. On three ranks, each has a copy of its KV head."""
    shape = {"hidden_size": 384, "intermediate_size": 768, "num_hidden_layers": 8, "head_dim": 128}
    shape |= {"num_key_value_heads": 1, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
    shape |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "vocab_size": 384}
    rope = made.HYBRID["rope_parameters"] | {"mrope_section": [6, 5, 5]}
    made.create(
        folder, transformers.Qwen3_5TextConfig(**made.HYBRID | shape | {"rope_parameters": rope})
    )
    return str(folder)


def family(gate, _tokenizer, name, count):
    if name == "granite":
        how, count = {"model": GRANITE, "tensor_parallel_size": 2}, count // 4
        ladders = [("expert_weights", (11, "moe", 1)), ("weight", (5, "attention", 0))]
    else:
        how = {"model": seeded_hybrid(gate.home / "model"), "enable_prefix_caching": False}
        ladders = [
            ("weight", it) for it in [(1, "deltanet", 2), (3, "attention", 0), (5, "mlp", 1)]
        ]
    tokenizer, sizes = transformers.AutoTokenizer.from_pretrained(how["model"]), [0.05, 0.02, 0.01]
    recordings = [engine.varied(tokenizer, "varied", count)]
    recordings += [it for each in ladders for it in ladder(tokenizer, *each, sizes)]
    engine.record(gate.home, "V1", recordings, compiling(), **SHIPPED, **how)
    check_offline(gate, f"compiled, {name}", gate.home / "varied")
    for each in ladders:
        report_ladder(gate, *each, sizes)


def speculation(gate, tokenizer, _setting, _count):
    text = "one two three one two three one two four one two"
    batches = [[engine.greedy(tokenizer.encode(it), 40) for it in (text, "a b a c a b a c a d a")]]
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    recordings = [{"name": "run", "batches": batches}]
    recordings.append(
        {"name": "wrong", "batches": batches, "fault": ["weight", 0, [9, "mlp"], 0.03]}
    )
    env = compiling() | {"SKIP_SAMPLER_WARM_UP": "1"}
    engine.record(gate.home, "V1", recordings, env, speculative_config=ngram, **ALONE)
    done = check_offline(gate, "compiled, n-gram speculation", gate.home / "run")
    assert "speculative tokens were rejected" in done.stdout
    gate.judged("audit", "wrong").blames("parity", [0], layer=9, op="mlp")


def connector(gate, tokenizer, _setting, _count):
    """Each prefix is stored under one recording and loaded under the next. The second is stored by
    an engine with a fault, and loaded by a healthy one."""
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(gate.home / "kv")}
    recordings = []
    for start, fault in enumerate([None, ["weight", 0, [9, "mlp"], 0.05]]):
        batches = [[engine.greedy(text_of(tokenizer, 140, start))]]
        recordings.append({"name": f"stored-{start}", "batches": batches, "fault": fault})
        recordings.append({"name": f"loaded-{start}", "batches": batches})
    env = compiling() | engine.LIKE_A_GPU
    engine.record(gate.home, "V1", recordings, env, kv_transfer_config=transfer, **ALONE)
    assert engine.client_saw(gate.home / "loaded-0")["answers"][0]["cached"] == 128
    check_offline(gate, "compiled, a prefix from a KV connector", gate.home / "loaded-0")
    gate.judged("audit", "loaded-1").blames("parity", [0], layer=9, op="mlp")


def cost(gate, tokenizer, _setting, count):
    """One engine answers the same requests with and without the tap, in turn."""
    requests = engine.varied(tokenizer, "", count // 5)["batches"][0]
    batch = [engine.greedy(it["prompt"], it["max_tokens"]) for it in requests]
    plan = [{"name": "warm-up", "batches": [batch]}]
    for at in range(ROUNDS):
        plan += [{"name": f"{it}-{at}", "batches": [batch], "tapped": it} for it in (False, True)]
    plan.append({"name": "timed", "batches": [batch], "options": {"timed": True}})
    engine.record(gate.home, "V1", plan, compiling(), **SHIPPED)

    def seconds(name):
        return engine.client_saw(gate.home / name)["seconds"]

    ratios = sorted(seconds(f"True-{at}") / seconds(f"False-{at}") for at in range(ROUNDS))
    row("tap over compiled", *(f"{it:.3f}" for it in (statistics.median(ratios), *ratios[::4])))
    own, whole = map(sum, zip(*engine.client_saw(gate.home / "timed")["processor"], strict=True))
    row("processor time of all workers", f"{whole:.2f} s", f"{whole / (whole - own):.4f} of it")
    files = [path for path in (gate.home / "timed").rglob("*") if path.is_file()]
    lines = (it for path in files if path.name == "rank-0.jsonl" for it in path.open())
    tokens = sum(json.loads(it).get("step", {}).get("rows", 0) for it in lines)
    # SmolLM2 has 30 layers of 192 keys and values, and 576 hidden dimensions, all in bf16.
    size = sum(path.stat().st_size for path in files) / (tokens * 2 * (30 * 2 * 192 + 576))
    row("the folder over its rows", f"{tokens} tokens", f"{size:.3f}")


ON_SMOLLM2 = [faults, attention, unchanged, served, speculation, connector, cost]
PARTS = {f"compiled-{part.__name__}": (part, None) for part in ON_SMOLLM2}
PARTS |= {f"compiled-{name}": (family, name) for name in ("granite", "hybrid")}
