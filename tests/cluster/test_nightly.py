"""`tpgate-launch nightly`."""

import json
import os
import re
import shutil
import xml.etree.ElementTree as xml

import pytest
from gate import LAUNCH, ROOT, TPGATE
from jobs import ENDLESS, Job, wait_for


@pytest.fixture
def night(gate, small_model):
    """Runs a night over two manifests, of which `b` asks for three ranks."""
    folder = gate.home / "manifests"
    (folder / "goldens").mkdir(parents=True)
    builtin = ROOT / "crates/runtime/src/builtin"
    suite = json.loads((builtin / "suite.json").read_text())
    for name, index, more in [("a", 0, {}), ("b", 3, {"tensor_parallel_size": 3})]:
        case = suite["testcases"][index]
        shutil.copy(builtin / "goldens" / f"{case['name']}.json", folder / "goldens")
        own = {"name": name, "hf_id": str(small_model), "testcases": [case]}
        (folder / f"{name}.json").write_text(json.dumps(suite | own | more))

    def run(*flags):
        done = gate.command([*NIGHT, *flags])
        done.folder = max((gate.home / "nights").glob("*/night.json"), default=gate.home).parent
        return done

    return run


NIGHT = [LAUNCH, "nightly", "manifests", "--backend", "cpu", "--worlds", "2"]
NIGHT += ["--link-max-bytes", "8MiB"]
PAUSE_AT_B = 'case "$*" in *b.json*) [ -e go ] || { touch at-b; sleep 600; };; esac'


def jobs(folder):
    return json.loads((folder / "night.json").read_text())["jobs"]


def wrapper(gate, line):
    """Makes a wrapper that runs this line of shell and then tpgate."""
    script = gate.home / "wrapped"
    script.write_text(f'#!/bin/sh\n{line}\nexec {TPGATE} "$@"\n')
    script.chmod(0o755)
    return ["--tpgate", script]


def test_each_manifest_runs_at_its_own_world_in_each_precision(night):
    done = night("--worlds", "1", "--precisions", "fp32,half").exits(0)
    ran = [(job["name"], job["world"], job["precision"]) for job in jobs(done.folder)]
    worlds = [("a", 2), ("a", 1), ("b", 3)]
    assert ran == [(*it, precision) for it in worlds for precision in ("fp32", "fp16")]
    assert len(xml.parse(done.folder / "junit.xml").findall(".//testcase")) >= 6


@pytest.mark.parametrize("command", ["nightly", "run"])
@pytest.mark.parametrize("mistake", ['{"colour": 1, ', "{,"])
def test_an_unreadable_manifest_fails_the_gate_and_the_others_run(gate, night, command, mistake):
    folder = gate.home / "manifests"
    (folder / "a.json").write_text(mistake + (folder / "a.json").read_text()[1:])
    (folder / "family.json").write_text(json.dumps({"schema": 1, "may_not_run": {"a": "not ours"}}))
    done = night() if command == "nightly" else gate.judged("run", "manifests", ranks=3)
    unreadable, other = done.exits(1).verdict["cases"]
    assert (unreadable["verdict"], other["verdict"]) == ("not_run", "pass")
    assert "a.json" in unreadable["why"] and "line 1" in unreadable["why"]


def test_the_help_claims_no_default_that_a_night_lacks(gate):
    text = gate.command([LAUNCH, "nightly", "--help"]).exits(0).stdout
    assert "[default: nightly]" in text
    assert "built-in suite" not in text and "[default: auto]" not in text


def test_the_back_end_must_be_named_and_cuda_never_passes_on_cpus(gate, night):
    gate.command([LAUNCH, "nightly", "manifests", "--worlds", 2]).refuses("--backend")
    done = gate.command([LAUNCH, "nightly", "manifests", "--worlds", 2, "--backend", "cuda"])
    assert done.exits(1).stdout.count("NOT RUN") == 2


def test_a_failure_stops_nothing_is_rerun_and_is_compared_with_earlier_nights(gate, night):
    first = night().exits(0)
    flags = wrapper(gate, 'case "$*" in *a.json*) set -- "$@" --inject drop:rank=1;; esac')
    failed = night(*flags).exits(1)
    a, b = jobs(failed.folder)
    assert (a["state"], a["diagnosis"], b["state"]) == ("fail", "follows_rank_unmoved", "pass")
    assert "chat n2: new failure" in failed.stdout
    assert (first.folder / jobs(first.folder)[0]["runs"][0]).exists()
    assert "chat n2: fixed" in night("--keep", 2).exits(0).stdout
    assert not (first.folder / jobs(first.folder)[0]["runs"][0]).exists()
    assert (failed.folder / a["runs"][0]).exists()


def test_a_flaky_case_is_never_green(gate, night):
    once = '[ "$OMPI_COMM_WORLD_RANK" = 1 ] && mkdir once 2>&- && set -- "$@" --inject drop:rank=1'
    done = night(*wrapper(gate, once)).exits(1)
    assert jobs(done.folder)[0]["diagnosis"] == "flaky" and "FLAKY" in done.stdout
    assert done.verdict["verdict"] == "fail"


def test_a_deadline_marks_the_rest_as_not_run(night):
    done = night("--deadline", "0s").exits(1)
    assert [(it["verdict"], it["why"]) for it in done.verdict["cases"]] == [
        ("not_run", "the deadline passed")
    ] * 2


def test_an_interrupted_night_resumes_where_it_stopped(gate, night):
    flags = wrapper(gate, PAUSE_AT_B)
    job = Job(gate, [*NIGHT, *flags])
    wait_for((gate.home / "at-b").exists)
    job.process.terminate()
    assert "--resume" in job.end().exits(1).stdout
    (gate.home / "go").touch()
    resumed = night(*flags, "--resume", "--out", job.folder).exits(0)
    assert "== b n3" in resumed.stdout and "== a n2" not in resumed.stdout
    (folder,) = job.folder.iterdir()
    assert [it["state"] for it in jobs(folder)] == ["pass", "pass"]


def stop(job):
    job.process.terminate()
    job.end().exits(1)


@pytest.mark.long
def test_a_running_night_is_neither_resumed_nor_pruned(gate, night):
    flags = wrapper(gate, PAUSE_AT_B)
    job = Job(gate, [*NIGHT, *flags])
    wait_for((gate.home / "at-b").exists)
    (running,) = job.folder.iterdir()
    (gate.home / "go").touch()
    night(*flags, "--resume", "--out", job.folder).refuses("still running")
    night("--keep", 1, "--out", job.folder).exits(0)
    first_run = running / jobs(running)[0]["runs"][0]
    assert first_run.exists()
    stop(job)
    night("--keep", 1, "--out", job.folder).exits(0)
    assert not first_run.exists()


@pytest.mark.long
def test_results_are_not_carried_over_to_other_launcher_arguments(gate, night):
    flags = wrapper(gate, PAUSE_AT_B)
    job = Job(gate, [*NIGHT, *flags])
    wait_for((gate.home / "at-b").exists)
    stop(job)
    (gate.home / "go").touch()
    again = night(*flags, "--launcher-arg=--tag-output", "--resume", "--out", job.folder)
    assert "== a n2" in again.exits(0).stdout


def test_a_fault_that_was_found_before_an_interruption_is_not_forgotten(gate, night):
    manifest = json.loads((gate.home / "manifests/a.json").read_text())
    case = {"name": "endless", "prompt": ENDLESS[1], "expected_prompt_tokens": len(ENDLESS[1])}
    endless = {"hf_id": manifest["hf_id"], "prefill_chunk": 1, "testcases": [case]}
    (gate.home / "manifests/a.json").write_text(json.dumps(endless))
    (gate.home / "manifests/goldens/chat.json").unlink()
    flags = wrapper(gate, '[ -e go ] || set -- "$@" --inject drop:rank=1')
    job = Job(gate, [*NIGHT, *flags])
    wait_for(lambda: list(job.folder.glob("*/*/*.safetensors")))
    stop(job)
    (gate.home / "go").touch()
    resumed = night(*flags, "--resume", "--out", job.folder).exits(1)
    (folder,) = job.folder.iterdir()
    assert [it["state"] for it in jobs(folder)] == ["fail", "pass"]
    assert "parity" in [finding["check"] for finding in jobs(folder)[0]["findings"]]
    assert "== a n2" not in resumed.stdout


@pytest.mark.parametrize("command", ["nightly", "run"])
@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        ("calibrated", 0),
        ("truncated", 1),
        ("calibrated and truncated", 1),
        ("int4 and truncated", 1),
        ("gone", 1),
        ("rank", 1),
    ],
)
def test_may_not_run_excuses_only_what_is_unsupported(
    gate, night, small_model, command, trouble, code
):
    model, folder = gate.home / "model", gate.home / "manifests"
    shutil.copytree(small_model, model)
    manifest = json.loads((folder / "a.json").read_text()) | {"hf_id": str(model)}
    if "calibrated" in trouble or trouble == "rank":
        manifest["quantization"] = "fp8"
    if "int4" in trouble:
        manifest["quantization"] = "int4_awq"
    if "truncated" in trouble:
        os.truncate(model / "model.safetensors", 5000)
    if trouble == "gone":
        shutil.rmtree(model)
    (folder / "a.json").write_text(json.dumps(manifest))
    (folder / "family.json").write_text(json.dumps({"schema": 1, "may_not_run": {"a": "not ours"}}))
    flags = []
    if trouble == "rank":
        # Rank 1 has its own copy of the manifests, in which this model cannot be read.
        shutil.copytree(folder, gate.home / "other/manifests")
        unreadable = json.dumps(manifest | {"hf_id": str(gate.home / "unmounted")})
        (gate.home / "other/manifests/a.json").write_text(unreadable)
        flags = wrapper(gate, '[ "$OMPI_COMM_WORLD_RANK" = 1 ] && cd other')
    run = [LAUNCH, "-n", 3, *flags, "run", "manifests"]
    done = night(*flags) if command == "nightly" else gate.command(run)
    assert re.search("^PASS +(b n3|long-a)", done.exits(code).stdout, re.M)
