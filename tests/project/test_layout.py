"""The directions of imports that ARCHITECTURE.md states."""

import re

import pytest
from gate import ROOT

CHECKING = {"audit", "judge", "verdict", "fault", "controls"}
MUST_NOT_KNOW = {
    "src/run": {"judge", "verdict", "report"},
    "src/manifest": {"Rank", "comm", "run", "Kernels", *CHECKING},
    "src/checkpoint": {"Rank", "comm", "run", "kernels", *CHECKING},
    "src/plan.rs": {"kernels", "comm", "files", *CHECKING},
    "src/model": {"cpu", "cuda", "mpi", "nccl", "bounds", *CHECKING},
    "src/kernels": {"model", "checkpoint", "plan", *CHECKING},
    "src/comm": {"model", "checkpoint", "plan", *CHECKING},
    "src/audit": {"fault", "judge", "verdict"},
    "src/evidence": {"judge", "audit", "fault"},
    "src/judge": {"mpi", "nccl", "Peers", "Kernels", "model", "fault", "files", "folder", "fs"},
    "src/fault": {"judge", "verdict", "audit"},
    "src/monitor": {"model", "checkpoint", "kernels"},
    "src/replay": {"mpi", "Peers"},
    "src/diff": {"mpi", "Peers"},
    "src/import": {"mpi", "Peers", "model"},
    "src/report": {"model", "checkpoint", "kernels"},
    "launcher": {"model", "checkpoint", "kernels"},
}


@pytest.mark.parametrize("module", MUST_NOT_KNOW)
def test_a_module_imports_nothing_that_it_must_not_know(module):
    files = [ROOT / module] if module.endswith(".rs") else (ROOT / module).rglob("*.rs")
    source = "".join(path.read_text() for path in files if path.name != "tests.rs")
    paths = re.findall(r"^\s*use (?:crate|std)::[^;]*;|\b(?:crate|std)(?:::\w+)+", source, re.M)
    named = set(re.findall(r"\w+", " ".join(paths)))
    assert named and not named & MUST_NOT_KNOW[module]
