"""The long tests and the benchmark of `tpgate audit` and `probe`. A wrong verdict is an error."""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

import compiled
import engine
import gpu_paths
import made
import made_moe
import nights
import other_families
import probing
import quantized
import samplers
import speed
import spread
import transformers
from gate import GRANITE, SMOLLM2, TPGATE, Gate
from rows import check_offline, report_clean, row
from server import serving
from test_audit_transformers import assert_a_case_for_each_request, families, send_traffic

# For each kind of fault, smaller sizes than the one that must be caught.
LADDERS = {
    "mlp": [0.005, 0.003, 0.002, 0.001],
    "o_proj": [0.01, 0.005, 0.003, 0.002],
    "rope_base": [-0.1, -0.03, -0.01],
    "corrupt_prefix": [0.1, 0.05, 0.02],
    "lost_term": [0.05, 0.02, 0.01],
    "final_norm": [0.01, 0.005, 0.003],
    "head": [0.01, 0.005, 0.003],
}
LAYERS = 30
ROUNDS = 5
# The cost of the tap is measured against PyTorch's own products.
OWN_LINEAR = {"CPU_SHIM_KEEPS_LINEAR": "1"}


def offline(gate, tokenizer, runner, count):
    recording = engine.varied(
        tokenizer, "varied", count, list(engine.RUNNERS).index(runner), runner
    )
    engine.record(gate.home, runner, [recording])
    check_offline(gate, f"vLLM {runner}, offline", gate.home / "varied")


def served(gate, tokenizer, runner, count):
    requests = engine.varied(tokenizer, "", count, 2 + list(engine.RUNNERS).index(runner), runner)
    line = f"TPGATE_TAP=run vllm serve {SMOLLM2} --tensor-parallel-size 3 --enforce-eager"
    with serving(gate.home, runner, line) as server:
        answers = server.send(requests["batches"][0])
        server.stop()
    done = engine.audit(gate, "run")
    engine.assert_a_case_for_each(done, answers)
    report_clean(f"vLLM {runner}, served", done)


def faults(gate, tokenizer, runner, _count):
    """Each fault beside the text and `diff`. Under V1, it also finds the smallest one caught."""
    recordings = {"clean": None} | {name: fault[0] for name, fault in engine.FAULTS.items()}
    if runner == "V1":
        for name, sizes in LADDERS.items():
            recordings |= {f"{name}{size}": [*engine.FAULTS[name][0][:3], size] for size in sizes}
        recordings |= {f"slot{at}": ["stale_slot", at % 3, at, 6 + at % 7] for at in range(LAYERS)}
    engine.record(gate.home, runner, [engine.probe(tokenizer, *it) for it in recordings.items()])
    clean = engine.client_saw(gate.home / "clean")["answers"]
    gate.judged("audit", "clean").exits(0)

    def place(done):
        cause = done.code == 1 and done.cause
        return cause and (cause["ranks"], cause["layer"], cause["op"])

    for name, (fault, *_) in engine.FAULTS.items():
        done = gate.judged("audit", name)
        engine.assert_named(done, name)
        sizes = [size for size in LADDERS.get(name, []) if f"{name}{size}" in recordings]
        found = [it for it in sizes if place(gate.judged("audit", f"{name}{it}")) == place(done)]
        text = "same" if engine.client_saw(gate.home / name)["answers"] == clean else "differs"
        diff = place(gate.judged("diff", "clean", name)) or "passes"
        smallest = [fault[3], *found][-1]
        row(runner, name, f"audit {place(done)}", f"text {text}", f"diff {diff}", smallest)
    if runner == "V1":
        places = [place(gate.judged("audit", f"slot{at}")) for at in range(LAYERS)]
        assert all(it in (False, ([at % 3], at, "attention")) for at, it in enumerate(places))
        row("one stale slot, in each layer in turn", f"{sum(map(bool, places))} of {LAYERS} caught")


def variants(gate, tokenizer, runner, _count):
    """Speculation, preemption, and sampling that is sharded by request."""
    probe = engine.probe(tokenizer, "clean")
    if runner == "V2":
        engine.record(gate.home, runner, [probe], enable_batch_sharded_sampling=True)
        check_offline(gate, "vLLM V2, sharded sampling", gate.home / "clean")
        return
    texts = ["one two three one two three one two four one two", "a b a c a b a c a d a"]
    repeating = {
        "name": "run",
        "batches": [[engine.greedy(tokenizer.encode(it), 24) for it in texts]],
    }
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    alone = {"tensor_parallel_size": 1}
    engine.record(gate.home / "ngram", runner, [repeating], speculative_config=ngram, **alone)
    done = check_offline(gate, "vLLM V1, n-gram speculation", gate.home / "ngram/run")
    assert "speculative tokens were rejected" in done.stdout

    recordings = [repeating, engine.preempted("preempted")]
    engine.record(gate.home / "plain", runner, recordings, **engine.SMALL_CACHE)
    gate("diff", "ngram/run", "plain/run").exits(0)
    assert engine.recomputed_tokens(gate.home / "plain/preempted") > 0
    check_offline(gate, "vLLM V1, preemption", gate.home / "plain/preempted")


def budget(gate, _tokenizer, runner, _count):
    qwen = gate.home / "qwen3"
    made.create(qwen, made.dense("qwen3", 4, 1, head_dim=64))
    recording = engine.varied(transformers.AutoTokenizer.from_pretrained(qwen), "run", 200)
    how = {"model": str(qwen), "tensor_parallel_size": 2, "dtype": "float16"}
    engine.record(gate.home / "cut", runner, [recording], {"TPGATE_TAP_MAX_TOKENS": "900"}, **how)
    done = gate.judged("audit", "cut/run").exits(0)
    numbers = [
        int(it["name"].split("-")[0]) for it in done.verdict["cases"] if it["verdict"] == "pass"
    ]
    assert done.verdict["coverage"] == {"requests": 200, "audited": len(numbers)}
    assert {number // 50 for number in numbers} == {0, 1, 2, 3}, numbers
    report_clean("vLLM V1, a small Qwen3 in fp16 on 2 ranks, with a small budget", done)


def experts(gate, _tokenizer, setting, count):
    """Clean traffic and wrong experts, on Granite or on a small model with a shared expert."""
    name, expert_parallel = setting
    model, layer = GRANITE, 11
    if name == "qwen":
        model, layer = str(gate.home / "model"), 1
        made_moe.qwen2_moe(Path(model), head_dim=64, hidden_size=384, **made_moe.VLLM_WIDTHS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    recordings = [engine.varied(tokenizer, "varied", count // 4)]
    recordings.append(engine.probe(tokenizer, "shifted", ["shifted_experts", 1, layer, 0]))
    if name == "qwen":
        recordings.append(engine.probe(tokenizer, "twice", ["shared_expert_summed", None, 1, 0]))
    how = {"model": model, "tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    engine.record(gate.home, "V1", recordings, **how)
    check_offline(gate, f"vLLM V1, {name}, expert parallel {expert_parallel}", gate.home / "varied")
    gate.judged("audit", "shifted").blames("parity", [1], layer=layer, op="moe")
    if name == "qwen":
        done = gate.judged("audit", "twice")
        done.blames("collective", [0, 1], layer=layer, op="moe")
        assert "the shared expert 2 times" in done.cause["message"]


def experts_in_transformers(gate, _tokenizer, world, count):
    send_traffic(gate, gate.home, world, count // 4, [GRANITE])
    done = engine.audit(gate, gate.home / "0")
    assert_a_case_for_each_request(done, json.loads((gate.home / "0.json").read_text()))
    report_clean(f"transformers on {world}, granite", done)


def through_transformers(gate, _tokenizer, world, count):
    small = families(gate.home / "models")
    # transformers cannot divide SmolLM2's three KV heads between two ranks.
    real = {1: [SMOLLM2, f"{SMOLLM2}:bfloat16:eager"], 2: [], 3: [SMOLLM2]}[world]
    # Several ranks are slow, so SmolLM2 gets half the requests and the small models share them.
    shared = count if world == 1 else count // len(small)
    alone = count if world == 1 else count // 2
    for name, models, each in [("real", real, alone), ("small", small, shared)]:
        home = gate.home / name
        if models:
            send_traffic(gate, home, world, each, models)
        for index, model in enumerate(models):
            done = engine.audit(gate, home / str(index))
            assert_a_case_for_each_request(done, json.loads((home / f"{index}.json").read_text()))
            report_clean(f"transformers on {world}, {Path(model).name}", done)


def in_turn(name, batch):
    """Five rounds of one batch, without the tap and then with it."""
    runs = [(f"{name}-{tapped}-{at}", tapped) for at in range(ROUNDS) for tapped in (False, True)]
    return [{"name": name, "batches": [batch], "tapped": tapped} for name, tapped in runs]


def report_overhead(gate, name):
    def seconds(tapped, at):
        return engine.client_saw(gate.home / f"{name}-{tapped}-{at}")["seconds"]

    ratios = sorted(round(seconds(True, at) / seconds(False, at), 2) for at in range(ROUNDS))
    eager = sorted(round(seconds(False, at), 1) for at in range(ROUNDS))
    spread = f"{ratios[0]} to {ratios[-1]}, of {eager[0]} to {eager[-1]} s"
    row(f"tap over eager, {name}", statistics.median(ratios), spread)


def prefill_cost(gate, _tokenizer, runner, _count):
    """Prefill in large steps is where the engine spends least on a token, so the tap costs most."""
    batch = [engine.greedy(list(range(at, at + 192)), 1) for at in range(1000, 3000, 200)]
    plan = [{"name": "warm-up", "batches": [batch]}, *in_turn("prefill", batch)]
    engine.record(gate.home, runner, plan, OWN_LINEAR, max_num_batched_tokens=512)
    report_overhead(gate, "prefill")


def cost(gate, tokenizer, runner, count):
    """One engine answers the same requests with and without the tap, in turn."""

    def recording(name, count, tapped):
        requests = engine.varied(tokenizer, name, count)["batches"][0]
        batch = [engine.greedy(it["prompt"], it["max_tokens"]) for it in requests]
        return {"name": name, "batches": [batch], "tapped": tapped}

    few = count // 10
    plan = [recording("warm-up", few, True)]
    plan += in_turn("few", plan[0]["batches"][0])
    plan += [recording("many", count, True), recording("many-untapped", count, False)]
    engine.record(gate.home, runner, plan, OWN_LINEAR)

    def seconds(name):
        return engine.client_saw(gate.home / name)["seconds"]

    report_overhead(gate, "few")
    row(f"tap over eager, {count} requests", f"{seconds('many') / seconds('many-untapped'):.2f}")
    start_up = engine.client_saw(gate.home / "many")["start_up"]
    for name, requests in [("few-True-0", few), ("many", count)]:
        timed = ["/usr/bin/time", "-f", "%e %M", TPGATE, "audit", name, "--out", gate.fresh()]
        audit, kilobytes = gate.command(timed).exits(0).stderr.splitlines()[-1].split()
        size = sum(path.stat().st_size for path in (gate.home / name).iterdir())
        row(
            f"{requests} requests",
            f"engine {start_up:.0f} + {seconds(name):.1f} s",
            f"audit {audit} s",
            f"{int(kilobytes) // 1024} MB",
            f"folder {size >> 20} MB",
        )


BY_RUNNER = [faults, offline, served, variants, samplers.sampled, samplers.temperature]
BY_RUNNER += [gpu_paths.asynchronous]
PARTS = {f"{part.__name__}-{it}": (part, it) for part in BY_RUNNER for it in engine.RUNNERS}
PARTS |= {f"transformers-{world}": (through_transformers, world) for world in (1, 2, 3)}
PARTS |= {
    f"experts-{name}-{way}": (experts, (name, way == "ep"))
    for name in ("qwen", "granite")
    for way in ("tp", "ep")
}
PARTS |= {"experts-transformers": (experts_in_transformers, 1)}
PARTS |= {"budget": (budget, "V1"), "prefill-cost": (prefill_cost, "V1")}
PARTS |= {part.__name__: (part, "V1") for part in gpu_paths.ON_V1}
PARTS |= {"cost": (cost, "V1")} | compiled.PARTS | probing.PARTS
PARTS |= quantized.PARTS | spread.PARTS | nights.PARTS | other_families.PARTS | speed.PARTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--requests", type=int, default=200)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    engine.install()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    for name in args.parts or PARTS:
        (part, setting), home = PARTS[name], Path(tempfile.mkdtemp(prefix=f"tpgate-{name}-"))
        print(f"{name}, in {home}, which is kept if it fails", flush=True)
        part(Gate(home), tokenizer, setting, args.requests)
        shutil.rmtree(home)


if __name__ == "__main__":
    main()
