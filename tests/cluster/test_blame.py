"""When the fault is in how a job was started or in what it was given, the report says so."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from gate import LAUNCH, MPIRUN, ROOT, TPGATE
from jobs import ENDLESS, Job

pytestmark = pytest.mark.alone

TINY = ROOT / "manifests/synthetic/tiny-qwen3"
WEIGHTS = "model.safetensors"
SHORT = ["--prompt", "Hi", "--max-new-tokens", 2]


@pytest.fixture
def model(gate):
    return shutil.copytree(TINY, gate.home / "model")


@pytest.fixture
def other(gate):
    """A checkpoint with the same shapes as `model`, and other weights."""
    gate("synth", "--like", TINY, "--to", "other", "--seed", 5).exits(0)
    return gate.home / "other"


@pytest.mark.parametrize("flags", [[], ["--inject", "drop:rank=1"], ["--skip", "weights"]])
def test_replay_refuses_another_checkpoint_of_the_same_shapes(gate, model, other, flags):
    run = gate.judged("--model", model, *SHORT, *flags, ranks=2)
    replay = ["replay", run.folder, "--rank", 1, "--model"]
    gate(*replay, other).refuses(other / WEIGHTS, "`model.embed_tokens.weight`")
    gate(*replay, TINY).exits(run.code)
    config = json.loads((TINY / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    gate(*replay, model).refuses("config.json", "`rms_norm_eps`")


def test_replay_notices_a_checkpoint_that_has_changed_or_says_that_it_cannot(gate, model, other):
    checked = gate.judged("--model", model, *SHORT).exits(0)
    unchecked = gate.judged("--model", model, *SHORT, "--skip", "weights").exits(0)
    shutil.copy(other / WEIGHTS, model)
    gate("replay", checked.folder, "--rank", 0).refuses("`model.embed_tokens.weight`")
    assert "no digests" in gate("replay", unchecked.folder, "--rank", 0).stdout


def test_a_rank_with_a_wrong_copy_is_replayed_with_that_copy_or_a_sound_one(gate, model, other):
    gate("synth", "--like", TINY, "--to", "third", "--seed", 6).exits(0)
    shutil.copy(other / WEIGHTS, model)
    ranks = [([], ["--model", it, *SHORT]) for it in (TINY, model, TINY)]
    replay = ["replay", gate.apart(*ranks).blames("weights", [1]).folder, "--rank"]
    assert "the fault reproduces" in gate(*replay, 1).exits(1).stdout
    sound = gate(*replay, 1, "--model", TINY).exits(1).stdout
    assert "in the rank's own" in sound and "device" not in sound
    gate(*replay, 1, "--model", "third").refuses("embed_tokens")
    gate(*replay, 0, "--model", model).refuses("embed_tokens")


@pytest.fixture
def stuck_start(gate):
    """The arguments with which mpirun keeps rank 2 inside MPI's start-up."""
    library, source = gate.home / "stuck.so", Path(__file__).with_name("stuck_start.c")
    subprocess.run(["mpicc", "-shared", "-fPIC", "-o", library, source], check=True)
    return ["-x", f"LD_PRELOAD={library}"]


@pytest.mark.parametrize(("env", "blamed"), [({}, [2]), ({"SPIN": "1"}, [])])
def test_ranks_that_wait_for_one_to_start_mpi_are_not_blamed(gate, stuck_start, env, blamed):
    flags = [f"--launcher-arg={word}" for word in stuck_start]
    done = Job(gate, [LAUNCH, "-n", 4, *flags, "--timeout", 3], env).end()
    assert done.blames("roll_call", blamed).verdict["missing_ranks"] == blamed


@pytest.mark.long
def test_without_the_launcher_a_job_that_never_starts_ends_by_itself(gate, stuck_start):
    done = Job(gate, [*MPIRUN, "-n", 3, *stuck_start, TPGATE, "--timeout", 0.5]).end()
    assert "did not start" in done.exits(1).stdout and "blamed" not in done.stdout


def overwrite(file, new):
    with file.open("r+b") as opened:
        opened.write(new.read_bytes())


CHANGES = {
    "rewritten": overwrite,
    "truncated": lambda file, _: os.truncate(file, 5000),
    "replaced": lambda file, new: new.rename(file),
    "removed": lambda file, _: file.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_that_changes_during_a_run_is_named_and_no_rank_is(gate, model, other, change):
    job = Job(gate, [*MPIRUN, "-n", 3, TPGATE, "--model", model, *ENDLESS]).wait_until_running(3)
    CHANGES[change](model / WEIGHTS, other / WEIGHTS)
    done = job.end().blames("roll_call", [])
    assert f"{model / WEIGHTS} was {change}" in done.cause["message"]
    assert len(done.verdict["findings"]) == 1


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize(
    ("one", "rest", "words"),
    [
        (["controls"], [], ["`controls` on rank", "`run` on ranks"]),
        ([], ["controls"], ["`run` on rank", "`controls` on ranks"]),
        (["controls", "--inject", "drop:rank=0"], ["controls"], ["--inject", "drop:rank=0"]),
        (["--trace-tokens", 1], [], ["--trace-tokens", "512 on ranks"]),
        (["--inject", "slow:rank=all,by=0"], [], ["--inject", "slow"]),
    ],
)
def test_ranks_with_different_commands_are_refused(gate, odd, one, rest, words):
    ranks = [([], [*(one if rank == odd else rest), "--model", TINY, *SHORT]) for rank in range(3)]
    gate.apart(*ranks).refuses("different commands", f"rank {odd}", *words)


@pytest.mark.parametrize("flags", [["--skip", "parity"], ["--exact"], ["--chunk", 1]])
def test_a_flag_that_makes_one_rank_fail_is_named(gate, flags):
    ranks = [([], ["--model", TINY, *SHORT, *(flags if rank == 1 else [])]) for rank in range(3)]
    done = gate.apart(*ranks).exits(1)
    assert done.verdict["blamed_ranks"] == [1] and f"ranks differ in {flags[0]}: " in done.stdout


def test_a_flag_that_only_a_later_rank_cannot_parse_is_named(gate):
    done = gate.apart(([], []), ([], ["--chunk", "x"]))
    assert done.code != 0 and "--chunk" in done.stderr
