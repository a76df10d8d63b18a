"""Runs the release binaries as a user would."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = ROOT / "target" / "release"
TPGATE = RELEASE / "tpgate"
LAUNCH = RELEASE / "tpgate-launch"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
# After a rank exits with an error, mpirun waits two seconds for the others. A verdict needs that
# time only if the rank died.
NO_GRACE = ["--mca", "odls_base_sigkill_timeout", "0"]
AS_ANYONE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}
TINY = ROOT / "manifests/synthetic/tiny-qwen3"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


@dataclass
class Done:
    code: int
    stdout: str
    stderr: str
    folder: Path | None

    @property
    def verdict(self):
        return json.loads((self.folder / "verdict.json").read_text())

    @property
    def case(self):
        return self.verdict["cases"][0]

    @property
    def cause(self):
        return self.verdict["findings"][0]

    def exits(self, code):
        assert self.code == code, f"exit {self.code}\n{self.stdout}\n{self.stderr}"
        assert "panicked" not in self.stderr
        return self

    def refuses(self, *words):
        """Exit 2, with one message that has all these words."""
        errors = [line for line in self.exits(2).stderr.splitlines() if line.startswith("error: ")]
        assert len(errors) == 1, self.stderr
        assert all(str(word) in errors[0] for word in words), errors[0]

    def blames(self, check, ranks, **place):
        cause = self.exits(1).cause
        assert (cause["check"], self.verdict["blamed_ranks"]) == (check, ranks), self.stdout
        assert {key: cause[key] for key in place} == place, self.stdout
        return self


class Gate:
    def __init__(self, home):
        self.home = home
        self.folders = 0

    def fresh(self):
        self.folders += 1
        return self.home / f"run-{self.folders}"

    def command(self, words, *, folder=None, env=None, cwd=None, stdin="", timeout=600):
        done = subprocess.run(
            [str(word) for word in words],
            cwd=cwd or self.home,
            env={**os.environ, **(env or {})},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        return Done(done.returncode, done.stdout, done.stderr, folder)

    def shell(self, line, **how):
        """A command line as it is printed or documented."""
        path = {"PATH": f"{RELEASE}:{os.environ['PATH']}"}
        return self.command(["bash", "-euo", "pipefail", "-c", line], env=path | AS_ANYONE, **how)

    def __call__(self, *args, **how):
        """One process, with no launcher and no `--out`."""
        return self.command([TPGATE, *args], **how)

    def judged(self, *args, ranks=None, **how):
        """A command that writes a verdict, under mpirun if `ranks` is given."""
        folder = self.fresh()
        ends_a_rank = any(str(arg).startswith(("kill", "stop", "hang")) for arg in args)
        launcher = [*MPIRUN, *([] if ends_a_rank else NO_GRACE), "-n", ranks] if ranks else []
        return self.command([*launcher, TPGATE, *args, "--out", folder], folder=folder, **how)

    def apart(self, *ranks, **how):
        """One job in which each rank has its own `(mpirun options, tpgate arguments)`."""
        folder, words = self.fresh(), []
        for options, args in ranks:
            words += [":", "-n", 1, *options, TPGATE, *args, "--out", folder]
        return self.command([*MPIRUN, *NO_GRACE, *words[1:]], folder=folder, **how)
