"""Background jobs, for tests that interfere with a run while it is going."""

import os
import subprocess
import time
from pathlib import Path

from gate import TPGATE, Done

ENDLESS = ["--prompt", "a long night " * 3000, "--chunk", "1"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


class Job:
    """A running job. Its processes are found by a marker in their environment."""

    def __init__(self, gate, words, env=None):
        self.folder = gate.fresh()
        self.mark = f"JOB_MARK={self.folder}".encode()
        self.output = gate.home / f"{self.folder.name}.out"
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [str(word) for word in [*words, "--out", self.folder]],
                cwd=gate.home,
                env={**os.environ, "JOB_MARK": str(self.folder), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def processes(self):
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                environment = (folder / "environ").read_bytes().split(b"\0")
                if self.mark in environment:
                    yield int(folder.name), (folder / "exe").readlink(), environment
            except OSError:
                continue

    def pid(self, rank):
        names = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"]
        marks = {f"{name}={rank}".encode() for name in names}
        ranks = (it for it in self.processes() if it[1].name == TPGATE.name)
        return next((pid for pid, _, environment in ranks if marks & set(environment)), None)

    def wait_until_running(self, world):
        journals = [self.folder / f"rank-{rank}.jsonl" for rank in range(world)]

        def running():
            assert self.process.poll() is None, self.output.read_text()
            return all(it.exists() and '{"run":0}' in it.read_text() for it in journals)

        wait_for(running)
        return self

    def end(self):
        """Waits for the job, which must leave no process behind."""
        try:
            code = self.process.wait(timeout=120)
            wait_for(lambda: not list(self.processes()), seconds=10)
        finally:
            for pid, _, _ in self.processes():
                os.kill(pid, 9)
        text = self.output.read_text()
        return Done(code, text, text, self.folder)
