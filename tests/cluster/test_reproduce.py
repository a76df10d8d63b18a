"""A `reproduce:` line gives the same failure when it is pasted into a shell in another folder."""

import json
import re
import shutil
import subprocess
import tarfile

import pytest
from gate import LAUNCH, MPIRUN, ROOT, TPGATE

CASE = ["--model", "it's here", "--prompt", "a 'b' $c\n--out", "--max-new-tokens", 2]


@pytest.fixture(autouse=True)
def model(gate):
    return shutil.copytree(ROOT / "manifests/synthetic/tiny-qwen3", gate.home / "it's here")


def paste(gate, done, env=None):
    """Runs the last line that was printed, in a shell that has no help with finding tpgate."""
    line = re.findall(r"^reproduce: (.*)", done.stdout, re.M)[-1]
    return gate.command(["bash", "-c", line], cwd="/", env=env)


def failures(done):
    return re.findall(r"^FAIL.*", done.stdout, re.M)


def assert_holds_no_secret(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert any(path.name == "command.json" for path in files)
    assert [path for path in files if b"hush" in path.read_bytes()] == []


def fails_again(gate, done, env=None):
    assert failures(paste(gate, done.exits(1), env).exits(1)) == failures(done) != []


@pytest.mark.parametrize(
    "start", [[TPGATE], [*MPIRUN, "-n", 3, TPGATE], [LAUNCH, "-n", 3]], ids=["alone", "mpi", "own"]
)
def test_however_a_job_was_started_it_is_run_again_or_replayed(gate, start):
    fails_again(gate, gate.command([*start, *CASE, "--tier", "nightly", "--out", "a run"]))
    wrong = gate.command([*start, *CASE, "--inject", "drop:rank=0", "--out=-b"]).exits(1)
    assert "the fault reproduces" in paste(gate, wrong).exits(1).stdout


@pytest.mark.parametrize(
    "fault",
    [
        "wrong_element",
        "skip_collective",
        "wrong_token",
        "device_error",
        "kill",
        "stale",
        "bad_reference",
    ],
)
def test_a_fault_that_one_process_cannot_show_runs_the_job_again(gate, fault):
    fails_again(gate, gate.command([LAUNCH, "-n", 3, *CASE, "--inject", f"{fault}:rank=1"]))


def test_each_rank_gets_its_own_arguments_again(gate):
    fails_again(gate, gate.apart(*[([], [*CASE, "--chunk", chunk]) for chunk in (4, 2, 4)]))


def test_the_environment_is_set_again_but_no_secret_is_written(gate):
    library = gate.home / "wrong.so"
    source = ROOT / "tests/ranks/one_wrong_element.c"
    subprocess.run(["mpicc", "-shared", "-fPIC", "-o", library, source], check=True)
    variables = [f"LD_PRELOAD={library}", "WRONG_CALL=3", "GH_PAT=hush"]
    flags = [f"--launcher-arg={word}" for variable in variables for word in ("-x", variable)]
    env = {"TPGATE_THREADS": "1", "NCCL_KEY": "hush"}
    done = gate.command([LAUNCH, "-n", 2, *flags, *CASE, "--out", "run"], env=env)
    # The values of variables that tpgate does not know come from the shell.
    fails_again(gate, done, {"WRONG_CALL": "3"})
    assert "TPGATE_THREADS=1 " in done.stdout and "hush" not in done.stdout
    gate("pack", "run", "--to", "pack").exits(0)
    with tarfile.open(gate.home / "pack") as pack:
        pack.extractall(gate.home / "run/unpacked", filter="data")
    assert_holds_no_secret(gate.home / "run")


@pytest.mark.parametrize("command", ["nightly", "fleet"])
def test_a_night_and_a_fleet_store_no_value_of_the_launchers_arguments(gate, command):
    manifest = {"hf_id": "it's here", "testcases": [{"name": "hi", "prompt": "Hi"}]}
    (gate.home / "hi.json").write_text(json.dumps(manifest))
    (gate.home / "hosts").write_text("localhost slots=2\n")
    flags = ["--hostfile=hosts", "--backend=cpu", "--launcher-arg=-x", "--launcher-arg=GH_PAT=hush"]
    done = gate.command([LAUNCH, command, "hi.json", *flags])
    assert done.code in (0, 1) and "hush" not in done.stdout + done.stderr, done.stderr
    assert_holds_no_secret(gate.home)


def test_controls_is_run_again_with_the_fault_that_it_missed(gate):
    missed = [
        "--inject",
        "scale:rank=1,by=1.0000002",
        "--precision",
        "fp32",
        "--reference",
        "plain",
    ]
    fails_again(gate, gate.judged("controls", *CASE, *missed, ranks=3))


@pytest.mark.long
def test_a_night_gives_the_command_for_one_job_and_no_diagnosis_of_a_missing_golden(gate):
    manifest = {"hf_id": "it's here", "testcases": [{"name": "hi", "prompt": "Hi"}]}
    (gate.home / "hi.json").write_text(json.dumps(manifest))
    (gate.home / "hosts").write_text("localhost slots=2\n")
    flags = ["--hostfile", "hosts", "--backend", "cpu", "--precisions", "fp16"]
    night = gate.command([LAUNCH, "nightly", "hi.json", *flags]).exits(1)
    assert "follows" not in night.stdout and ", again" not in night.stdout
    (gate.home / "hosts").unlink()
    again = paste(gate, night).exits(1)
    assert failures(again)[0] == failures(night)[0] and "2 ranks" in again.stdout
