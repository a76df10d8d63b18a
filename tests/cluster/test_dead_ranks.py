"""When a rank dies or stops, the verdict names it, and not the ranks that waited for it."""

import os
import signal

import pytest
from gate import LAUNCH, MPIRUN, TPGATE
from jobs import ENDLESS, Job, wait_for

pytestmark = pytest.mark.alone

PLAIN = [*MPIRUN, "-n", 4, TPGATE]
LAUNCHED = [LAUNCH, "-n", 4]


def lost(done, ranks, words):
    assert done.code != 0
    assert done.verdict["verdict"] == "fail"
    assert done.verdict["missing_ranks"] == done.verdict["blamed_ranks"] == ranks, done.stdout
    assert words in done.cause["message"]


@pytest.mark.parametrize(
    ("how", "rank"),
    [(PLAIN, 1), pytest.param(PLAIN, 3, marks=pytest.mark.long), (LAUNCHED, 0), (LAUNCHED, 2)],
)
@pytest.mark.parametrize(
    ("sig", "words"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "no heartbeat")]
)
def test_a_killed_or_stopped_rank_is_named(gate, how, rank, sig, words):
    job = Job(gate, [*how, *ENDLESS, "--timeout", 3]).wait_until_running(4)
    os.kill(job.pid(rank), sig)
    done = job.end()
    lost(done, [rank], words)
    assert done.code == 1 or how is PLAIN


def test_the_verdict_says_where_a_rank_died(gate):
    flags = ["--case", "long-a", "--inject", "kill:rank=1,layer=2,chunk=3"]
    done = Job(gate, [*LAUNCHED, *flags]).end()
    done.blames("roll_call", [1], case="long-a", chunk=3, layer=2, op="mlp")


def test_a_spinning_rank_is_named_with_its_place_and_earlier_cases_are_kept(gate):
    done = gate.judged("--timeout", 3, "--inject", "hang:rank=2,layer=1,chunk=3", ranks=4)
    lost(done.blames("roll_call", [2], case="long-a", chunk=3, layer=1), [2], "no progress")
    outcomes = [case["verdict"] for case in done.verdict["cases"]]
    assert outcomes == ["pass", "pass", "pass", "fail", "not_run", "not_run"]
    assert gate.judged("check", done.folder).verdict == done.verdict


@pytest.mark.parametrize("how", [PLAIN, LAUNCHED])
def test_sigterm_leaves_a_failed_verdict_that_says_so(gate, how):
    job = Job(gate, [*how, *ENDLESS]).wait_until_running(4)
    job.process.terminate()
    lost(job.end(), [], "SIGTERM")


def test_without_the_launcher_the_death_of_rank_0_leaves_a_folder_that_fails(gate):
    job = Job(gate, [*PLAIN, *ENDLESS]).wait_until_running(4)
    os.kill(job.pid(0), signal.SIGKILL)
    assert job.end().code != 0
    assert "unfinished" in gate("check", job.folder).exits(1).stdout


def test_ranks_do_not_outlive_a_killed_launcher(gate):
    # The launcher passes on what the ranks print, so their last words need a file of their own.
    script = gate.home / "start"
    script.write_text(f'#!/bin/sh\nexec {TPGATE} "$@" >> ranks.log 2>&1\n')
    script.chmod(0o755)
    job = Job(gate, [*LAUNCHED, "--tpgate", script, *ENDLESS]).wait_until_running(4)
    job.process.kill()
    job.end()
    assert "lost the run's collector" in (gate.home / "ranks.log").read_text()


@pytest.mark.parametrize("fate", ["exit 3", "exit 0", "kill -9 $$", "exec sleep 600"])
def test_a_rank_that_never_reaches_mpi_is_named(gate, fate):
    script = gate.home / "start"
    script.write_text(f'#!/bin/sh\n[ "$OMPI_COMM_WORLD_RANK" = 2 ] && {fate}\nexec {TPGATE} "$@"\n')
    script.chmod(0o755)
    done = Job(gate, [*LAUNCHED, "--tpgate", script, "--timeout", 4]).end()
    assert 2 in done.exits(1).verdict["missing_ranks"]
    assert "never started" in done.cause["message"]
    assert done.verdict["blamed_ranks"] == [2] or "sleep" not in fate


def test_the_channel_is_on_loopback_alone_when_all_ranks_are_local(gate):
    job = Job(gate, [*LAUNCHED, *ENDLESS]).wait_until_running(4)
    sockets = gate.command(["ss", "-Hltnp"]).stdout.splitlines()
    ours = [line.split()[3] for line in sockets if f"pid={job.process.pid}," in line]
    job.process.terminate()
    job.end()
    assert len(ours) == 1 and ours[0].startswith("127.0.0.1:")


def test_an_unwritable_run_folder_is_refused(gate):
    (gate.home / "file").touch()
    gate.command([*PLAIN, "--out", "file/run"]).refuses("file/run", "--out")


@pytest.mark.parametrize("blocks", [4, 40])
def test_a_disk_that_fills_up_is_an_error_and_never_a_pass(gate, blocks):
    (gate.home / "disk").mkdir()
    mount = f"mount -t tmpfs -o size={4 * blocks}k none disk"
    if gate.shell(f"unshare -rm {mount}").code != 0:
        pytest.skip("this user cannot mount a small disk")
    job = f"{mount}; mpirun -n 2 tpgate --out disk/run; code=$?; ls disk/run; exit $code"
    done = gate.shell(f"unshare -rm sh -c '{job}'")
    done.refuses("disk/run", "No space left")
    assert "PASS" not in done.stdout and "verdict.json" not in done.stdout


def test_a_rank_killed_before_the_roll_call_is_named(gate):
    job = Job(gate, [*LAUNCHED, *ENDLESS])
    pid = wait_for(lambda: job.pid(1))
    wait_for(lambda: len(os.listdir(f"/proc/{pid}/task")) > 2)
    os.kill(pid, signal.SIGKILL)
    lost(job.end().exits(1), [1], "died")
