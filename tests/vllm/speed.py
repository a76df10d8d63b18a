"""The parts of `scripts/bench` that time the audit and the probe on real vLLM, beside transformers.

The recordings are made once, and kept in target/bench/recordings.
"""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import engine
import torch
from gate import ROOT, TPGATE
from probing import checkpoint, vllm
from rows import row
from spread import both_kinds

STORE = ROOT / "target/bench/recordings"
CORES = sorted(os.sched_getaffinity(0))
ONE_CORE = ["taskset", "-c", CORES[0]]
TWO_RANKS = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
MEASURED = ["time", "-f", "spent %e %U %S %M"]
# The peer is held to the same instructions as tpgate.
AVX2 = {"TPGATE_INSTRUCTIONS": "avx2", "ATEN_CPU_CAPABILITY": "avx2"}
AVX2 |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def record(tokenizer):
    ids = torch.randint(100, 40000, [4700], generator=torch.Generator().manual_seed(0)).tolist()
    prefix = tokenizer.encode((ROOT / "LICENSE").read_text() * 2)[:4000]
    tails = [ids[7 * at :][:7] for at in range(100)]
    first = [engine.greedy(prefix, 1)]
    recordings = [engine.varied(tokenizer, "many", 200), engine.varied(tokenizer, "few", 20)]
    recordings += [
        {"name": "prefix", "batches": [first]},
        {"name": "tails", "batches": [[engine.greedy(it, 2) for it in tails]]},
        {"name": "behind", "batches": [first, [engine.greedy(prefix + it, 2) for it in tails]]},
    ]
    sizes = {"max_model_len": 4096, "max_num_batched_tokens": 1024}
    engine.record(STORE, "V1", both_kinds(recordings), **sizes)


def spent(gate, *words, env=None):
    """Seconds on the clock, seconds of processor time, and the largest process's MB."""
    done = gate.command([*MEASURED, *words], env=env, timeout=3000).exits(0)
    clock, user, system, kilobytes = map(float, done.stderr.split()[-4:])
    return {"clock": clock, "processor": user + system, "MB": kilobytes / 1024}


def peer(gate, answers, env=None):
    (path := gate.home / "answers.json").write_text(json.dumps(answers))
    words = [*ONE_CORE, sys.executable, ROOT / "benches/forced.py", checkpoint(), path]
    return float(gate.command(words, env=env, timeout=3000).exits(0).stdout)


def audit_round(gate):
    def audit(name, start=ONE_CORE, env=None):
        # An audit that follows a tap finds the recording in the page cache, as the peer its model.
        for path in filter(
            Path.is_file, [*(STORE / name).rglob("*"), *Path(checkpoint()).iterdir()]
        ):
            subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
        return spent(gate, *start, TPGATE, "audit", STORE / name, "--backend", "cpu", env=env)

    answers = engine.client_saw(STORE / "many")["answers"]
    # The peer computes each prompt whole, so it is compared for each token that it computes.
    tokens = sum(len(it["prompt"]) + len(it["tokens"]) - 1 for it in answers)
    own_tokens = tokens - sum(it["cached"] for it in answers)
    rate, narrow = (tokens / peer(gate, answers, env) for env in (None, AVX2))
    yield from {"the peer's tokens a second": rate, "the same with AVX2": narrow}.items()
    for kind, name in [("", "eager"), ("cache-", "cache")]:
        many = audit(f"{kind}many")
        yield f"{name}: tokens a second", own_tokens / many["processor"]
        yield f"{name}: over the peer", own_tokens / many["processor"] / rate
        slower = audit(f"{kind}many", env=AVX2)["processor"]
        yield f"{name}: over the peer, with AVX2", own_tokens / slower / narrow
        behind, *apart = (audit(kind + it)["processor"] for it in ("behind", "prefix", "tails"))
        yield f"{name}: tails behind a prefix, over both apart", behind / sum(apart)
        yield f"{name}: MB", many["MB"]
        yield f"{name}: memory of 200 requests over 20", many["MB"] / audit(f"{kind}few")["MB"]
        two = audit(f"{kind}many", ["taskset", "-c", f"{CORES[0]},{CORES[1]}", *TWO_RANKS])
        yield f"{name}: two ranks over one", many["clock"] / two["clock"]


def audit_speed(gate, tokenizer, rounds, _count):
    if not (STORE / "cache-behind.json").exists():
        record(tokenizer)
    figures = defaultdict(list)
    for _ in range(int(os.environ.get("ROUNDS", rounds))):
        for name, value in audit_round(gate):
            figures[name].append(value)
            print(f"{name}: {value:.2f}", file=sys.stderr, flush=True)
    for name, values in figures.items():
        row(name, f"{statistics.median(values):.2f}", f"{min(values):.2f} to {max(values):.2f}")


def probe_speed(gate, _tokenizer, _setting, _count):
    """The server's time is left out, and so are the directions, of which the peer has none."""
    with vllm(gate, 1) as server:
        words = [TPGATE, "probe", server.url, "--model", checkpoint(), "--no-directions"]
        own = spent(gate, *ONE_CORE, *words, "--seed", 1, "--out", folder := gate.fresh())
    answers = []
    for it in json.loads((folder / "probe.json").read_text())["round"]["exchanges"]:
        prompt, answer = it["request"]["prompt"], it["outcome"]["answered"]
        first = len(prompt) - 1 - len(answer["prompt_logprobs"])
        answers.append({"prompt": prompt, "tokens": answer["tokens"], "first": first})
    row("probe: over the peer", f"{peer(gate, answers) / own['processor']:.2f}")


PARTS = {"audit-speed": (audit_speed, 3), "probe-speed": (probe_speed, None)}
