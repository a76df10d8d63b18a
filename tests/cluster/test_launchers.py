"""Hostfiles, two hosts, and MPICH."""

import os
import shlex
import signal
import subprocess

import pytest
from gate import LAUNCH, ROOT
from jobs import ENDLESS, Job

pytestmark = pytest.mark.alone

NEAR, FAR = "10.211.0.1", "10.211.0.2"


@pytest.mark.parametrize("hostfile", sorted((ROOT / "hostfiles").glob("*.hosts")))
def test_each_example_hostfile_gives_a_command(gate, hostfile):
    done = gate.command([LAUNCH, "--hostfile", hostfile, "--dry-run", "--prompt", "it's"]).exits(0)
    words = shlex.split(done.stdout)
    hosts = words[words.index("--host") + 1].split(",")
    assert words[:3] == ["mpirun", "-n", str(len(hosts))] and words[-1] == "--prompt=it's"
    assert not (gate.home / "runs").exists()


def test_the_local_hostfile_runs_however_it_is_saved(gate):
    text = (ROOT / "hostfiles/local.hosts").read_text()
    (gate.home / "my hosts").write_text(text, encoding="utf-16", newline="\r\n")
    done = Job(gate, [LAUNCH, "--hostfile", "my hosts", "--case", "chat"]).end().exits(0)
    assert done.verdict["world_size"] == 4


def test_a_broken_hostfile_is_refused_by_line(gate):
    (gate.home / "hosts").write_text("a slots=2\nb slots=two\n")
    gate.command([LAUNCH, "--hostfile", "hosts"]).refuses("hosts", "line 2", "slots")


def test_the_launcher_of_another_mpi_is_refused(gate):
    gate.command([LAUNCH, "-n", 2, "--launcher", "mpich"]).refuses("built against Open MPI")


@pytest.fixture
def two_hosts(gate, tmp_path_factory):
    """Two network namespaces on a veth pair. The far one cannot see the near one's folder.

    Gives the launcher's command, and a function that runs a command on the far host.
    """
    if subprocess.run(["unshare", "-nmu", "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make namespaces")
    hold = "hostname {}; ip link set lo up; {} echo; exec sleep 600"
    hide = f"mount -t tmpfs none {gate.home};"
    near, far = (
        subprocess.Popen(["unshare", "-nmu", "sh", "-c", line], stdout=subprocess.PIPE)
        for line in (hold.format("near", ""), hold.format("far", hide))
    )

    def on(host, line):
        subprocess.run(["nsenter", f"-t{host.pid}", "-n", "sh", "-ec", line], check=True)

    try:
        near.stdout.readline(), far.stdout.readline()
        on(near, f"ip link add wire type veth peer name wire netns {far.pid}")
        for host, address in [(near, NEAR), (far, FAR)]:
            on(host, f"ip address add {address}/24 dev wire; ip link set wire up")
        agent = tmp_path_factory.mktemp("agent") / "remote-shell"
        agent.write_text(f'#!/bin/sh\nshift\nexec nsenter -t{far.pid} -n -m -u sh -c "$*"\n')
        agent.chmod(0o755)
        (gate.home / "hosts").write_text(f"{NEAR} slots=2\n{FAR} slots=2\n")
        enter = ["nsenter", f"-t{near.pid}", "-n", "-u", "env", f"OMPI_MCA_plm_rsh_agent={agent}"]
        yield [*enter, LAUNCH], lambda line: on(far, line)
    finally:
        for host in (near, far):
            host.kill()
            host.wait()


def test_the_suite_passes_across_two_hosts_that_share_no_folder(gate, two_hosts):
    done = Job(gate, [*two_hosts[0], "--hostfile", "hosts"]).end().exits(0)
    assert [info["host"] for info in done.verdict["ranks"]] == ["near", "near", "far", "far"]


def test_cutting_the_link_names_the_far_ranks(gate, two_hosts):
    launch, on_far = two_hosts
    job = Job(gate, [*launch, "--hostfile", "hosts", *ENDLESS, "--timeout", 4])
    job.wait_until_running(4)
    on_far("ip link set wire down")
    assert job.end().blames("roll_call", [2, 3]).verdict["missing_ranks"] == [2, 3]


@pytest.mark.parametrize(
    ("when", "diagnosis"),
    [
        ('"$(hostname)" = far', "follows the device"),
        ('"$OMPI_COMM_WORLD_RANK" = 2', "the rank (code"),
    ],
)
@pytest.mark.long
def test_a_rerun_on_other_hosts_tells_hardware_from_code(
    gate, two_hosts, tmp_path_factory, when, diagnosis
):
    seen = tmp_path_factory.mktemp("seen-by-both")
    fault = f'[ {when} ] && set -- "$@" --inject "drop:rank=$OMPI_COMM_WORLD_RANK"'
    (seen / "start").write_text(f'#!/bin/sh\n{fault}\nexec {LAUNCH.with_name("tpgate")} "$@"\n')
    (seen / "start").chmod(0o755)
    gate(
        "synth", "--like", ROOT / "crates/runtime/src/builtin/config.json", "--to", seen / "model"
    ).exits(0)
    cases = [
        ROOT / "crates/runtime/src/builtin/suite.json",
        "--case",
        "chat",
        "--model",
        seen / "model",
    ]
    flags = ["--hostfile", "hosts", "--backend", "cpu", "--tpgate", seen / "start"]
    done = Job(gate, [*two_hosts[0], "nightly", *cases, *flags]).end().exits(1)
    assert diagnosis in done.stdout and "is wrong at layer" in done.stdout


@pytest.fixture(scope="module")
def mpich():
    """The launcher of a build against MPICH, which `scripts/test` makes."""
    return ROOT / "target/mpich/release/tpgate-launch"


def test_a_build_against_mpich_passes_there_and_refuses_open_mpi(gate, mpich):
    done = Job(gate, [mpich, "-n", 4]).end().exits(0)
    assert done.verdict["ranks"][3]["facts"]["mpi"].startswith("MPICH")
    gate.command([mpich, "-n", 2, "--launcher", "openmpi"]).refuses("built against MPICH")


def test_ranks_that_share_a_core_yield_it_inside_mpich(gate, mpich, tmp_path):
    shim, source = tmp_path / "shim.so", ROOT / "tests/cluster/await_yield.c"
    subprocess.run(["mpicc.mpich", "-shared", "-fPIC", "-o", shim, source], check=True)
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]
    rank = ["env", f"LD_PRELOAD={shim}", mpich.with_name("tpgate"), "--case", "chat"]
    done = gate.command([*one_core, "mpiexec.mpich", "-n", 2, *rank, "--timeout", 10]).exits(0)
    assert done.stderr.count("gave way") == 2


@pytest.mark.parametrize(("rank", "sig"), [(0, signal.SIGKILL), (2, signal.SIGSTOP)])
def test_a_killed_or_stopped_rank_is_named_under_mpich(gate, mpich, rank, sig):
    job = Job(gate, [mpich, "-n", 4, *ENDLESS, "--timeout", 3]).wait_until_running(4)
    os.kill(job.pid(rank), sig)
    assert job.end().exits(1).verdict["missing_ranks"] == [rank]
