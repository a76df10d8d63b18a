"""Kills or stops a rank at random moments, and reports how soon and how often it is named.

    PYTHONPATH=tests python tests/cluster/drill.py mpirun|launcher|mpich KILL|STOP ROUNDS

It measures time, so it is not a test.
"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from gate import LAUNCH, MPIRUN, ROOT, TPGATE, Gate
from jobs import ENDLESS, Job, wait_for

TIMEOUT = 1
STARTS = {
    "mpirun": [*MPIRUN, "-n", 4, TPGATE],
    "launcher": [LAUNCH, "-n", 4],
    "mpich": [ROOT / "target/mpich/release/tpgate-launch", "-n", 4],
}


def signal_one_rank(gate, rng, how, sig):
    job, supervised = Job(gate, [*STARTS[how], *ENDLESS, "--timeout", TIMEOUT]), how != "mpirun"
    rank = rng.randrange(0 if supervised else 1, 4)
    # Under the launcher, half of the signals are sent while MPI is starting.
    if supervised and rng.random() < 0.5:
        pid = wait_for(lambda: job.pid(rank))
        wait_for(lambda: len(os.listdir(f"/proc/{pid}/task")) > 2)
    else:
        pid = job.wait_until_running(4).pid(rank)
        time.sleep(rng.random() / 2)
    os.kill(pid, signal.Signals[f"SIG{sig}"])
    sent_at = time.time()
    done = job.end()
    right = done.verdict["missing_ranks"] == [rank] and (done.code == 1 or not supervised)
    if not right or done.code == 0:
        print(f"rank {rank}, exit {done.code}:\n{done.stdout}")
    return right and done.code != 0, (job.folder / "verdict.json").stat().st_mtime - sent_at


if __name__ == "__main__":
    how, sig, rounds = sys.argv[1:]
    with tempfile.TemporaryDirectory() as home:
        gate, rng = Gate(Path(home)), random.Random(0)
        right, delays = zip(
            *(signal_one_rank(gate, rng, how, sig) for _ in range(int(rounds))), strict=True
        )
    print(f"{how} {sig}: {sum(right)} of {rounds} named rightly, within {max(delays):.2f} s")
