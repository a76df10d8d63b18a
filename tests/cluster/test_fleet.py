"""`tpgate-launch fleet` on six hosts that are network namespaces, with real MPI."""

import json
import shlex
import signal

import namespaces
import pytest
from gate import LAUNCH, TPGATE
from jobs import Job, wait_for

pytestmark = pytest.mark.alone

QUICK = ["--case", "chat", "--link-max-bytes", "1MiB"]
# It spares the start job, so that the rounds have to find the host.
WRONG = """{ [ "$OMPI_COMM_WORLD_SIZE" = 1 ] ||
    set -- "$@" --inject "scale:rank=$OMPI_COMM_WORLD_RANK,by=1.05"; }"""


@pytest.fixture
def hosts(tmp_path_factory):
    with namespaces.hosts(tmp_path_factory.mktemp("hosts"), 6) as made:
        yield made


def start(gate, hosts, *flags, before="", slots=1):
    """`before` is a line of shell that each rank runs before tpgate, with its arguments."""
    (gate.home / "hosts").write_text("".join(f"{it} slots={slots}\n" for it in hosts.names))
    (script := gate.home / "wrapped").write_text(f'#!/bin/sh\n{before}\nexec {TPGATE} "$@"\n')
    script.chmod(0o755)
    words = [
        *hosts.enter,
        LAUNCH,
        "fleet",
        "--hostfile",
        "hosts",
        "--tpgate",
        script,
        "--backend",
        "cpu",
    ]
    return Job(gate, [*words, *flags])


def fleet(gate, hosts, *flags, **how):
    return start(gate, hosts, *QUICK, *flags, **how).end()


def assert_names(done, suspects, everyone, drains=True):
    verdict = done.exits(1).verdict
    assert sorted({it["host"] for it in verdict["suspects"]}) == suspects, done.stdout
    assert verdict["cleared"] == [it for it in everyone if it not in suspects], done.stdout
    cleared = (done.folder / "cleared.hosts").read_text().splitlines()
    assert [line.split()[0] for line in cleared] == verdict["cleared"]
    assert [shlex.split(line)[2] for line in verdict["drain"]] == [
        f"NodeName={it}" for it in suspects if drains
    ]
    assert all((done.folder / f"{it['runs'][0]}.log").exists() for it in verdict["suspects"])


def test_a_clean_fleet_passes_and_says_which_links_ran(gate, hosts):
    done = fleet(gate, hosts).exits(0)
    assert (done.verdict["suspects"], done.verdict["cleared"]) == ([], hosts.names)
    pairs = set()
    for case in done.verdict["cases"]:
        ranks = json.loads((done.folder / case["run_folder"] / "verdict.json").read_text())["ranks"]
        pairs |= {(a["host"], b["host"]) for a in ranks for b in ranks if a["host"] < b["host"]}
        assert len({probe["call"] for probe in ranks[0]["link"]}) == 6
    assert done.verdict["links"] == {"ran": len(pairs), "total": 15} and len(pairs) > 10
    assert f"{len(pairs)} of the 15 links ran" in done.stdout
    assert (done.folder / "report.html").read_text().count('<i class="cleared" title') == 6


@pytest.mark.parametrize(
    "bad", [["h3"], pytest.param(["h2", "h5"], marks=pytest.mark.long)], ids=str
)
def test_hosts_that_compute_wrongly_are_named(gate, hosts, bad):
    done = fleet(gate, hosts, before=f"case $(hostname) in {'|'.join(bad)}) {WRONG};; esac")
    assert_names(done, bad, hosts.names)
    assert all("is wrong at layer" in it["why"] for it in done.verdict["suspects"])


def test_a_dead_host_and_a_hung_one_stop_nothing(gate, hosts):
    (hosts.folder / "h2").unlink()
    (hosts.folder / "h6.hung").touch()
    assert_names(fleet(gate, hosts, "--timeout", 8), ["h2", "h6"], hosts.names)


@pytest.mark.long
def test_two_hosts_that_cannot_reach_each_other_are_named_as_a_link(gate, hosts):
    for one, other in [("h4", "h5"), ("h5", "h4")]:
        hosts.on(one, f"ip route add blackhole {namespaces.address(other)}")
    done = fleet(gate, hosts, "--timeout", 5)
    assert_names(done, ["h4", "h5"], hosts.names)
    assert "the link between h4 and h5 is at fault" in done.cause["message"]


@pytest.mark.long
def test_a_fault_that_follows_the_rank_names_no_host(gate, hosts):
    done = fleet(gate, hosts, "--inject", "scale:rank=1,by=1.05").exits(1)
    assert done.verdict["suspects"] == done.verdict["cleared"] == done.verdict["drain"] == []
    assert "software" in done.cause["message"] and "follows rank 1" in done.cause["message"]


@pytest.mark.long
def test_a_host_that_is_wrong_in_all_its_devices_alike_is_outvoted(gate, hosts, small_model):
    like = small_model / "config.json"
    gate("synth", "--like", like, "--to", other := gate.home / "other", "--seed", 5).exits(0)
    model = f'm={small_model}; [ "$(hostname)" = h2 ] && m={other}; set -- "$@" --model "$m"'
    hosts.names = hosts.names[:4]
    flags = ["--prompt", "Hi", "--link-max-bytes", "1MiB", "--group", 2, "--exact"]
    done = start(gate, hosts, *flags, before=model, slots=2).end()
    assert_names(done, ["h2"], hosts.names)
    first = json.loads((done.folder / "round-1.2/verdict.json").read_text())
    assert first["verdict"] == "pass" and "other devices give" in done.stdout


@pytest.mark.long
def test_a_slow_host_is_reported_and_still_cleared(gate, hosts):
    slow = '[ "$(hostname)" = h4 ] && export TPGATE_INSTRUCTIONS=portable'
    flags = ["--prompt", "a long night " * 40, "--link-max-bytes", "1MiB", "--group", 2]
    done = start(gate, hosts, *flags, before=slow).end().exits(0)
    assert "h4 is slow" in done.stdout and done.verdict["cleared"] == hosts.names


@pytest.mark.long
def test_two_hosts_are_too_few_to_tell_apart(gate, hosts):
    hosts.names = hosts.names[:2]
    done = fleet(gate, hosts, before=f'[ "$(hostname)" = h2 ] && {WRONG}')
    assert_names(done, ["h1", "h2"], hosts.names, drains=False)
    assert "h1 or h2" in done.stdout and "two more hosts" in done.stdout


def test_a_signal_ends_every_job_and_leaves_a_verdict(gate, hosts):
    job = start(gate, hosts, *QUICK, "--duration", "10m")
    wait_for((job.folder / "round-1.2/rank-2.jsonl").exists)
    job.process.send_signal(signal.SIGTERM)
    done = job.end().exits(1)
    assert "SIGTERM" in done.cause["message"] and done.verdict["cleared"] == []


def test_a_failure_is_kept_although_a_signal_cuts_its_round_short(gate, hosts):
    """From the second round on, h3 is wrong and the jobs without it never end."""
    hosts.names = hosts.names[:4]
    late = f"[ -e {gate.home}/run-1/round-2.1.log ]"
    before = f'if {late}; then set -- "$@" --duration 10m; [ "$(hostname)" != h3 ] || {WRONG}; fi'
    job = start(gate, hosts, *QUICK, before=before)
    wait_for(lambda: "FAIL" in "".join(it.read_text() for it in job.folder.glob("round-2.*.log")))
    job.process.send_signal(signal.SIGTERM)
    verdict = job.end().exits(1).verdict
    assert len(verdict["cleared"]) == 2 and verdict["drain"] == []
    assert "h3" not in (job.folder / "cleared.hosts").read_text()
    assert [it["check"] for it in verdict["findings"]] == ["parity", "roll_call"]


def test_the_jobs_end_when_the_fleet_is_killed(gate, hosts):
    job = start(gate, hosts, *QUICK, "--duration", "10m")
    wait_for((job.folder / "round-1.2/rank-2.jsonl").exists)
    job.process.kill()
    job.end().exits(-signal.SIGKILL)


@pytest.mark.parametrize("when", ["at once", "once it has reported"])
def test_a_host_whose_start_job_alone_fails_is_not_cleared(gate, hosts, when):
    hosts.names = hosts.names[:3]
    kill = {"at once": "kill -9 $$"}.get(when, 'set -- "$@" --inject kill:rank=0')
    before = f'[ "$(hostname) $OMPI_COMM_WORLD_SIZE" = "h2 1" ] && {kill}'
    assert_names(fleet(gate, hosts, before=before), ["h2"], hosts.names)


def test_a_slot_with_no_partner_left_is_not_cleared(gate, hosts):
    hosts.names = hosts.names[:2]
    (hosts.folder / "h2").unlink()
    done = fleet(gate, hosts).exits(1)
    assert [it["host"] for it in done.verdict["suspects"]] == ["h2"]
    assert done.verdict["cleared"] == [] and "no partner" in done.stdout


def test_no_host_is_drained_if_all_fail_alike(gate, hosts):
    hosts.names = hosts.names[:2]
    done = fleet(gate, hosts, before='set -- "$@" --inject kill:rank=0').exits(1)
    assert done.verdict["suspects"] == done.verdict["cleared"] == done.verdict["drain"] == []
    for name in hosts.names:
        (hosts.folder / name).unlink()
    fleet(gate, hosts).refuses("no host can run a job", "No such file", "start-1.log")


def test_a_mistake_in_the_command_blames_no_host(gate):
    def refused(*flags):
        return gate.command([LAUNCH, "fleet", "--backend", "cpu", *flags])

    gate.command([LAUNCH, "fleet", "--hosts", "localhost:4"]).refuses("--backend cuda")
    refused("--hosts", "localhost:4", "--skip", "parity").refuses("--skip")
    refused("--hosts", "localhost:4", "--launcher-arg=--bogus").refuses("turned", "--bogus")
    refused().refuses("--hostfile")
    refused("--hosts", "localhost").refuses("--group", "1 slots")
    refused("--hosts", "localhost:4", "--group", 5).refuses("--group", "4 slots")
    refused("--hosts", "localhost:4", "absent.json").refuses("absent.json")
    refused("--hosts", "localhost:4", "--case", "chta").refuses("chta", "chat")


def test_a_slurm_allocation_is_split_without_a_hostfile(gate):
    allocation = {"SLURM_JOB_NODELIST": "gpu[01-02]", "SLURM_GPUS_ON_NODE": "4"}
    words = [LAUNCH, "fleet", "--dry-run", "--group", 2, "--backend", "cuda"]
    done = gate.command(words, env=allocation).exits(0)
    jobs = [shlex.split(line) for line in done.stdout.splitlines()]
    places = [(job[job.index("--hosts") + 1], job[-1]) for job in jobs]
    assert places == [(f"gpu0{at}:2", f"--devices={it}") for at in (1, 2) for it in ("0,1", "2,3")]
