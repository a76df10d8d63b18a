"""The same binary on Open MPI 5, which kills the survivors of a death twice as soon as 4 does."""

import os
import signal

import pytest
from gate import LAUNCH, MPIRUN, ROOT, TPGATE
from jobs import ENDLESS, Job

PREFIX = ROOT / "target/open-mpi-5"
pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(
        not PREFIX.exists(), reason="scripts/install-tests needs micromamba to install Open MPI 5"
    ),
]


@pytest.mark.parametrize("how", [[*MPIRUN, "-n", 4, TPGATE], [LAUNCH, "-n", 4]])
def test_a_killed_rank_is_named_before_the_survivors_are_killed(gate, how):
    env = {"PATH": f"{PREFIX}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{PREFIX}/lib"}
    job = Job(gate, [*how, *ENDLESS], env).wait_until_running(4)
    os.kill(job.pid(2), signal.SIGKILL)
    done = job.end()
    assert "Open MPI v5" in done.verdict["ranks"][0]["facts"]["mpi"]
    assert done.code != 0 and done.verdict["blamed_ranks"] == [2] and "died" in done.stdout
    assert (done.folder / "report.html").exists()
