"""One timed run of each engine."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TPGATE = ROOT / "target/release/tpgate"
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
RUN = (TPGATE, "run", "--backend", "cpu")
# A child's peak memory count starts at its parent's, so GNU time is used as a small parent process.
MEASURED = ("time", "-f", "KB %M")
CORES = len(os.sched_getaffinity(0))
UNCHECKED = ("--skip", "weights,collective,parity")
# PyTorch is several times faster in fp32 than in bf16 on a processor without bf16 instructions.
PEER_DTYPE = "bfloat16" if "bf16" in Path("/proc/cpuinfo").read_text() else "float32"
# A shell's count of the bytes read includes those of the children that it has waited for.
COUNTED = ("sh", "-c", '"$@" && grep rchar /proc/$$/io', "sh")
PROMPT_TOKENS, NEW_TOKENS = 512, 16

Figures = dict[str, float]


@dataclass
class Model:
    name: str
    folder: Path
    prompt: str
    ids: Path
    gguf: Path


def timed(words: list[Any], **env: str) -> tuple[subprocess.CompletedProcess[str], float]:
    began = time.monotonic()
    done = subprocess.run(
        list(map(str, words)), env=os.environ | env, capture_output=True, text=True, check=True
    )
    return done, time.monotonic() - began


def peak(stderr: str) -> float:
    """The peak resident memory in MB, from GNU time's output. It includes shared libraries."""
    return (
        max(int(line.split()[1]) for line in stderr.splitlines() if line.startswith("KB ")) / 1024
    )


def judged(ranks: int, flags: list[Any], **env: str) -> tuple[dict[str, Any], Figures]:
    """The first case's verdict, the time to exit, the peak memory and all ranks' reads."""
    with tempfile.TemporaryDirectory() as scratch:
        out, sizes = Path(scratch) / "run", Path(scratch) / "sizes"
        measured = [*COUNTED, *MEASURED, "-a", "-o", sizes, *RUN]
        done, seconds = timed([*MPIRUN, "-n", ranks, *measured, *flags, "--out", out], **env)
        case = json.loads((out / "verdict.json").read_text())["cases"][0]
        # One rank reads the program itself, for its digest.
        read = sum(map(int, re.findall(r"rchar: (\d+)", done.stdout))) - TPGATE.stat().st_size
        return case, {"total s": seconds, "MB": peak(sizes.read_text()), "read MB": read / 2**20}


def stored_mb(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 2**20


def request(model: Model, prompt: str, new_tokens: int) -> list[Any]:
    return ["--model", model.folder, "--prompt", prompt, "--max-new-tokens", new_tokens]


def phases(model: Model) -> dict[str, tuple[str, int]]:
    """A prompt and a number of new tokens for each phase, so that the phase dominates its run."""
    return {"prefill": (model.prompt, 1), "decode": (model.prompt[:8], 64)}


def tpgate(model: Model, ranks: int, *flags: Any, **env: str) -> Figures:
    own = request(model, model.prompt, NEW_TOKENS)
    case, figures = judged(ranks, [*own, *flags], **env)
    timing, decoded = case["timing"], len(case["token_ids"]) - 1
    return figures | {
        "prefill tok/s": 1e3 * len(case["prompt_token_ids"]) / timing["prefill_ms"],
        "decode tok/s": 1e3 * decoded / timing["decode_ms"],
        "work s": sum(timing.values()) / 1e3,
    }


def work(model: Model, ranks: int, prompt: str, new_tokens: int, *flags: str) -> Figures:
    """The time in prefill, decode and the checks on them."""
    case, figures = judged(ranks, [*request(model, prompt, new_tokens), *flags])
    return figures | {"work s": sum(case["timing"].values()) / 1e3}


def llama(model: Model, program: str, flash: int) -> Figures:
    tokens = len(json.loads(model.ids.read_text()))
    common = [*MEASURED, program, "-m", model.gguf, "-t", CORES, "-fa", flash]
    common += ["-r", 1, "-o", "json"]
    prefill, _ = timed([*common, "-p", tokens, "-n", 0])
    decode, _ = timed([*common, "-p", 0, "-n", NEW_TOKENS - 1, "-d", tokens])
    rates = [json.loads(done.stdout)[0]["avg_ts"] for done in (prefill, decode)]
    return {"prefill tok/s": rates[0], "decode tok/s": rates[1], "MB": peak(prefill.stderr)}


def transformers(model: Model, dtype: str = PEER_DTYPE) -> Figures:
    script = [Path(__file__).with_name("answer.py"), model.folder, model.ids, NEW_TOKENS, dtype]
    # Without its cache of bytecode, Python would compile torch and transformers at every launch.
    env = {"OMP_NUM_THREADS": str(CORES), "PYTHONDONTWRITEBYTECODE": ""}
    done, seconds = timed([*MEASURED, sys.executable, *script], **env)
    prefill, decode = json.loads(done.stdout.splitlines()[-1])
    return {
        "total s": seconds,
        "prefill tok/s": len(json.loads(model.ids.read_text())) / prefill,
        "decode tok/s": (NEW_TOKENS - 1) / decode,
        "MB": peak(done.stderr),
    }
