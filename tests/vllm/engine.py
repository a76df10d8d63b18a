"""Installs vLLM and the tap in an environment of their own, and runs the engine on CPUs."""

import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path

import traffic
from gate import ROOT, SMOLLM2

HERE = Path(__file__).parent
VENV = Path(os.environ.get("TPGATE_VLLM_VENV", ROOT / ".venv-vllm"))
RUNNERS = {
    "V1": {"VLLM_USE_V2_MODEL_RUNNER": "0"},
    "V2": {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
}
# Small blocks and steps give cache hits and chunked prefill on short prompts.
ENGINE = {
    "model": SMOLLM2,
    "tensor_parallel_size": 3,
    "dtype": "bfloat16",
    "max_model_len": 256,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 16,
    "block_size": 32,
    "enable_prefix_caching": True,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}
LIKE_A_GPU = {"CPU_SHIM_SCHEDULES_LIKE_A_GPU": "1"}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192}
WITH_YARN = {"hf_overrides": {"rope_parameters": YARN | {"rope_theta": 100_000}}}
SMALL_CACHE = {"num_gpu_blocks_override": 5, "max_model_len": 128}
# Each has the arguments of `Faults.inject`, and the check, layer and op that must name it.
FAULTS = {
    "mlp": (["mlp", 1, 14, 0.01], "parity", 14, "mlp"),
    "o_proj": (["o_proj", 2, 7, 0.02], "parity", 7, "attention"),
    "rope_base": (["rope_base", None, 0, -0.9], "parity", 0, "attention"),
    "stale_slot": (["stale_slot", 1, 0, 6], "parity", 0, "attention"),
    "corrupt_prefix": (["corrupt_prefix", 0, 12, 0.25], "parity", 12, "attention"),
    "swapped_caches": (["swapped_caches", None, 0, 0], "parity", 0, "attention"),
    "lost_term": (["lost_term", 2, 20, 1.0], "collective", 20, "mlp"),
    "final_norm": (["final_norm", None, 0, 0.02], "parity", None, "logits"),
    "head": (["head", 1, 0, 0.02], "parity", None, "logits"),
}


def install(wheel=None):
    """The tap comes from this checkout, unless its `wheel` is given."""
    subprocess.run([HERE / "install", VENV], check=True)
    with tempfile.TemporaryDirectory() as work:
        # setuptools builds in the source folder, and would reuse files that it had left there.
        stale = shutil.ignore_patterns("build", "*.egg-info")
        source = shutil.copytree(ROOT / "tap", Path(work, "tap"), ignore=stale)
        pip = [VENV / "bin/uv", "pip", "install", "--quiet", "--python", VENV / "bin/python"]
        again = ["--no-deps", "--reinstall-package", "tpgate-tap"]
        subprocess.run([*pip, *again, wheel or source, "xxhash"], check=True)


def in_environment(words, runner, **env):
    """The arguments of `subprocess.run` for a command in vLLM's environment."""
    paths = {"PYTHONPATH": str(HERE), "PATH": f"{VENV}/bin:{os.environ['PATH']}"}
    return {
        "args": ["bash", "-c", '. "$0" && exec "$@"', HERE / "env.sh", *map(str, words)],
        "env": {**os.environ, **paths, **RUNNERS[runner], **env},
    }


def record(home, runner, recordings, env=None, **engine):
    """Makes each recording in a folder under `home`, and returns what the engine printed."""
    home.mkdir(parents=True, exist_ok=True)
    plan, log = home / "plan.json", home / "engine.log"
    plan.write_text(json.dumps({"engine": ENGINE | engine, "recordings": recordings}))
    tap = {"TPGATE_TAP": str(home / recordings[0]["name"]), **(env or {})}
    with log.open("w") as file:
        how = in_environment(["python", HERE / "offline.py", plan], runner, **tap)
        done = subprocess.run(**how, stdout=file, stderr=file, timeout=3000)
    assert done.returncode == 0, log.read_text()[-6000:]
    return log.read_text()


def client_saw(folder):
    return json.loads(folder.with_name(f"{folder.name}.json").read_text())


def varied(tokenizer, name, count, seed=0, runner="V1"):
    # The V2 runner's sampler is interpreted here, and takes a third of a second for each token.
    requests = traffic.varied(tokenizer, count, seed, 16 if runner == "V1" else 4)
    return {"name": name, "batches": [[asdict(request) for request in requests]]}


def greedy(prompt, max_tokens=4):
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


def probe(tokenizer, name, fault=None):
    """Two requests in one batch, and then one that finds the second's prefix in the cache."""
    plain = tokenizer.encode(" ".join(traffic.SENTENCES[11:13]))
    chats = [traffic.chat(tokenizer, text) for text in traffic.SENTENCES[:2]]
    batches = [[greedy(plain, 5), greedy(chats[0], 3)], [greedy(chats[1], 1)]]
    return {"name": name, "batches": batches, "fault": fault}


def of_the_cache(recording, **options):
    """An eager engine is recorded as a compiled one is, which saves compiling it."""
    return recording | {"name": f"cache-{recording['name']}", "options": {"cache": True, **options}}


def shifted(name, **settings):
    """The sampler is given its logits shifted by 1,000 ids."""
    request = {"prompt": [5, 6, 7], "max_tokens": 8, **settings}
    return {"name": name, "batches": [[request]], "fault": ["shifted_logits", None, 0, 1000]}


def preempted(name):
    """Two requests that each outgrow half of `SMALL_CACHE`."""
    batch = [greedy(list(range(first, first + 62)), 6) for first in (1000, 2000)]
    return {"name": name, "batches": [batch]}


def recomputed_tokens(folder):
    """How many times a request was fed a position that it had been fed before."""
    records = map(json.loads, (folder / "rank-0.jsonl").read_text().splitlines())
    segments = [it for record in records for it in record.get("step", {}).get("segments", [])]
    fed = [(it["request"], it["start"] + at) for it in segments for at in range(len(it["tokens"]))]
    return len(fed) - len(set(fed))


def audit(gate, folder):
    return gate.judged("audit", folder, "--show-text", timeout=3000)


def assert_a_case_for_each(done, answers):
    """The audit passed, and has each request as the client saw it."""
    cases = done.exits(0).verdict["cases"]
    audited = sorted((case["prompt_token_ids"], case["token_ids"]) for case in cases)
    assert audited == sorted((answer["prompt"], answer["tokens"]) for answer in answers)
    assert all({"prompt", "parity", "output"} <= set(case["checks_run"]) for case in cases)


def assert_named(done, fault):
    (_, rank, *_), check, layer, op = FAULTS[fault]
    done.blames(check, [0, 1, 2] if rank is None else [rank], layer=layer, op=op)
