"""Runs, nights and fleets on a real Slurm cluster, whose GPUs are the doubles."""

import json
import os
import platform
import subprocess

import pytest
from gate import LAUNCH, RELEASE, ROOT, TPGATE
from test_cuda_clusters import manifest

pytestmark = pytest.mark.alone

SMALL = ["--backend", "cuda", "--link-max-bytes", "64KiB"]
SRUN, MPIRUN = ["--launcher", "slurm"], []
ALLOCATIONS = [
    "--gpus-per-node=4",
    "-n8 --gpus=8",
    "--ntasks-per-node=4 --gpus-per-task=1",
    "--gres=gpu:4 --exclusive",
]


@pytest.fixture
def slurm(gate, host):
    """Runs a command beside the cluster. Each rank first runs the line of shell `before`."""
    is_debian_12 = platform.freedesktop_os_release().get("VERSION_CODENAME") == "bookworm"
    may_unshare = subprocess.run(["unshare", "-nmpf", "true"], capture_output=True).returncode == 0
    if not (is_debian_12 and may_unshare):
        pytest.skip("the cluster needs Debian 12, and a user who can make namespaces")

    def run(*words, before="", folder=None):
        (rank := gate.home / "rank").write_text(
            f'#!/bin/sh\nexport DOUBLE_HOST=$(hostname | tr -d n)\n{before}\nexec {TPGATE} "$@"\n'
        )
        rank.chmod(0o755)
        doubles = host(checked=0)
        doubles["XDG_CACHE_HOME"] = str(gate.home / "kernels")
        # Slurm's own libraries are on the path that the cluster sets.
        keep = f'LD_LIBRARY_PATH={doubles.pop("LD_LIBRARY_PATH")}:$LD_LIBRARY_PATH exec "$@"'
        inside = ["env", *map("=".join, doubles.items()), "sh", "-c", keep, "-", *words]
        env = {"XDG_CACHE_HOME": str(ROOT / "target"), "PATH": f"{RELEASE}:{os.environ['PATH']}"}
        return gate.command([ROOT / "tests/cluster/with-slurm", *inside], env=env, folder=folder)

    return run


@pytest.fixture
def launch(gate, slurm, models):
    def run(allocation, command, *flags, program=LAUNCH, **how):
        words = [program, command, manifest(gate, models), *SMALL, "--tpgate", gate.home / "rank"]
        salloc, folder = ["salloc", "--quiet", "-N2", *allocation.split()], gate.fresh()
        return slurm(*salloc, *words, *flags, "--out", folder, folder=folder, **how)

    return run


def gpus_that_ran(done, pattern):
    verdicts = [json.loads(path.read_text()) for path in done.folder.glob(pattern)]
    return {rank["device"] for verdict in verdicts for rank in verdict["ranks"]}


def assert_all_cleared(done):
    assert (done.exits(0).folder / "cleared.hosts").read_text() == "n1 slots=4\nn2 slots=4\n"
    for jobs in ("round", "nvls"):
        assert len(gpus_that_ran(done, f"{jobs}-*/verdict.json")) == 8


# CI takes one allocation under each launcher.
@pytest.mark.parametrize(
    ("allocation", "launcher"),
    [
        pytest.param(allocation, launcher, marks=[pytest.mark.long] * (row != column))
        for row, allocation in enumerate(ALLOCATIONS)
        for column, launcher in enumerate([MPIRUN, SRUN])
    ],
    ids=str,
)
def test_a_sound_fleet_is_cleared_however_it_was_allocated(launch, allocation, launcher):
    assert_all_cleared(launch(allocation, "fleet", *launcher))


@pytest.mark.parametrize("hosts", [[], pytest.param(["--hosts", "n1, n2"], marks=pytest.mark.long)])
def test_a_bad_gpu_that_is_not_the_first_is_named(launch, hosts):
    before = '[ "$(hostname)" != n2 ] || export DOUBLE_BAD_GPU=2'
    verdict = launch("--gres=gpu:4", "fleet", *SRUN, *hosts, before=before).exits(1).verdict
    [suspect] = verdict["suspects"]
    assert (suspect["host"], suspect["device"][:6], verdict["cleared"]) == ("n2", "GPU-a2", ["n1"])
    assert ["NodeName=n2" in line for line in verdict["drain"]] == [True]


@pytest.mark.long
def test_jobs_that_outlast_the_timeout_do_not_queue_for_their_node(gate, launch):
    # No job of the first round gets going before all four have been started.
    wait = f"touch {gate.home}/up-$PMIX_NAMESPACE; until [ $(ls {gate.home}/up-* | wc -l) -ge 4 ]"
    before = f'[ "$OMPI_COMM_WORLD_SIZE" = 1 ] || {{ {wait}; do sleep 0.1; done; }}'
    flags = ["--group", 2, "--timeout", 20]
    done = launch("--ntasks-per-node=4 --gpus-per-node=4", "fleet", *flags, before=before)
    assert_all_cleared(done)


@pytest.mark.parametrize("launcher", [MPIRUN, SRUN], ids=str)
def test_a_job_that_is_turned_down_is_a_refusal_in_the_schedulers_words(launch, launcher):
    words = ["is not available"] if launcher else ["n3", "not in your allocation"]
    done = launch("--gres=gpu:4", "fleet", *launcher, "--hosts", "n1,n3")
    done.refuses("turned the job down", *words)
    assert "DRAIN" not in done.stdout and not (done.folder / "cleared.hosts").exists()
    launch("--gres=gpu:4", "run", *launcher, "--hosts", "n3:2").refuses(*words)


@pytest.mark.long
def test_a_node_that_cannot_be_reached_is_a_suspect(gate, slurm, models):
    words = [LAUNCH, "fleet", manifest(gate, models), *SMALL, *SRUN, "--tpgate", gate.home / "rank"]
    kill = 'kill -9 "$(cat "${SLURM_CONF%/*}/n2.pid")"; exec "$@"'
    salloc = ["salloc", "--quiet", "-N2", "--gres=gpu:2", "sh", "-c", kill, "-"]
    verdict = slurm(*salloc, *words, "--out", "f", folder=gate.home / "f").exits(1).verdict
    assert ([it["host"] for it in verdict["suspects"]], verdict["cleared"]) == (["n2"], ["n1"])


@pytest.mark.long
def test_nodes_with_unequal_shares_are_cleared_for_what_a_step_can_have(launch):
    done = launch("-n6 --gpus-per-task=1", "fleet", *SRUN).exits(0)
    assert done.verdict["cleared_in_part"] == ["n1"] and "first 2 of its 4 GPUs" in done.stdout
    assert launch("-n6 --gpus-per-task=1", "run", *SRUN).exits(0).verdict["world_size"] == 6


@pytest.mark.long
def test_a_fleet_runs_under_mpich(gate, launch):
    built = ROOT / "target/mpich/release"
    before = f'exec {built}/tpgate "$@"'
    assert_all_cleared(launch(ALLOCATIONS[1], "fleet", program=built / LAUNCH.name, before=before))


@pytest.mark.parametrize("launcher", [MPIRUN, SRUN], ids=str)
def test_ranks_go_where_the_gpus_are_and_a_killed_one_is_named(launch, launcher):
    # Slurm gives this allocation seven tasks on one node, and one on the other.
    done = launch("-n8 --gpus=8", "run", *launcher, "--world", 6, "--inject", "kill:rank=5")
    assert done.blames("roll_call", [5]).verdict["ranks"][5]["host"] == "n2"
    assert len(gpus_that_ran(done, "verdict.json")) == 6


def test_a_night_moves_a_failed_job_to_other_gpus(launch):
    before = '[ "$(hostname)" != n1 ] || export DOUBLE_BAD_GPU=0'
    done = launch(ALLOCATIONS[2], "nightly", "--worlds", 2, before=before)
    assert "follows the device" in done.exits(1).stdout


def test_the_example_batch_script_runs_a_night(gate, slurm, models):
    script = ROOT / "hostfiles/nightly.sbatch"
    done = slurm(
        "sbatch", "--wait", "--output=night.log", script, manifest(gate, models), *SMALL[1:]
    )
    assert done.code == 0, (gate.home / "night.log").read_text()
    [night] = (gate.home / "nights").iterdir()
    assert len(json.loads((night / "verdict.json").read_text())["cases"]) == 2
