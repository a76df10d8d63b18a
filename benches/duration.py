"""Measures how a soak's memory and run folder grow with its length, and strikes one late."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from engines import ROOT

RELEASE = ROOT / "target/release"
CASES = ["run", str(ROOT / "manifests/llama/smollm2-135m.json"), "--tier", "premerge"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
RANKS = 4


def soak(folder: Path, seconds: float) -> dict[str, float]:
    """`time` gives the peak of the largest process. That is rank 0, which hosts the collector."""
    flags = ["--duration", str(seconds), "--out", str(folder)]
    job = [*MPIRUN, "-n", str(RANKS), str(RELEASE / "tpgate"), *CASES, *flags]
    done = subprocess.run(["/usr/bin/time", "-f", "%M", *job], capture_output=True, check=True)
    totals = json.loads((folder / "verdict.json").read_text())["soak"]
    return {
        "cases": totals["cases"],
        "tokens": totals["tokens"],
        "peak MB": int(done.stderr.splitlines()[-1]) / 1024,
        "folder MB": sum(path.stat().st_size for path in folder.iterdir()) / 2**20,
    }


def strike_once(home: Path, call: int) -> None:
    """Makes MPI give rank 1 one wrong element, in one all-reduce of the whole soak."""
    library, folder = home / "wrong.so", home / "struck"
    source = ROOT / "tests/ranks/one_wrong_element.c"
    subprocess.run(["mpicc", "-shared", "-fPIC", "-o", library, source], check=True)
    rank = [str(RELEASE / "tpgate"), *CASES, "--duration", "1h", "--out", str(folder)]
    wrong = ["-x", f"LD_PRELOAD={library}", "-x", f"WRONG_CALL={call}"]
    ranks = ["-n", "1", *rank, ":", "-n", "1", *wrong, *rank, ":", "-n", str(RANKS - 2), *rank]
    began = time.monotonic()
    subprocess.run([*MPIRUN, *ranks], capture_output=True)
    cause = json.loads((folder / "verdict.json").read_text())["findings"][0]
    print(
        f"after {time.monotonic() - began:.0f} s, in {cause['case']}: {cause['message']}",
        flush=True,
    )
    subprocess.run([RELEASE / "tpgate", "replay", folder, "--rank", "1"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="the length of the short soak")
    parser.add_argument("--call", type=int, default=100_000, help="the all-reduce that goes wrong")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        short, long = (soak(home / str(times), times * args.seconds) for times in (1, 10))
        for name, first in short.items():
            print(f"| {name} | {first:.2f} | {long[name]:.2f} | {long[name] / first:.3f} |")
        strike_once(home, args.call)


if __name__ == "__main__":
    main()
