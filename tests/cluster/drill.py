"""Kills or stops a rank at random moments, and reports how soon and how rightly it is named.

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


def strike(gate, dice, how, blow):
    job, supervised = Job(gate, [*STARTS[how], *ENDLESS, "--timeout", TIMEOUT]), how != "mpirun"
    rank = dice.randrange(0 if supervised else 1, 4)
    # Under the launcher, half of the blows fall while MPI is starting.
    if supervised and dice.random() < 0.5:
        pid = wait_for(lambda: job.pid(rank))
        wait_for(lambda: len(os.listdir(f"/proc/{pid}/task")) > 2)
    else:
        pid = job.wait_until_running(4).pid(rank)
        time.sleep(dice.random() / 2)
    os.kill(pid, signal.Signals[f"SIG{blow}"])
    struck = time.time()
    done = job.end()
    right = done.verdict["missing_ranks"] == [rank] and (done.code == 1 or not supervised)
    if not right or done.code == 0:
        print(f"rank {rank}, exit {done.code}:\n{done.stdout}")
    return right and done.code != 0, (job.folder / "verdict.json").stat().st_mtime - struck


if __name__ == "__main__":
    how, blow, rounds = sys.argv[1:]
    with tempfile.TemporaryDirectory() as home:
        gate, dice = Gate(Path(home)), random.Random(0)
        right, delays = zip(
            *(strike(gate, dice, how, blow) for _ in range(int(rounds))), strict=True
        )
    print(f"{how} {blow}: {sum(right)} of {rounds} named rightly, within {max(delays):.2f} s")
