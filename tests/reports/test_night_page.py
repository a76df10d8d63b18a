"""What a night tells its owner in the morning: its verdict, its page, and the example workflow."""

import json
import os
import shutil
import subprocess

import pytest
import yaml
from gate import LAUNCH, RELEASE, ROOT, TPGATE, Gate

NAME = "a <b>%41 #?"
WORKFLOW = ROOT / "hostfiles/nightly.github.yml"


@pytest.fixture(scope="module")
def nights(tmp_path_factory, small_model):
    """Two good nights, and then one with other weights, another build and a fault."""
    gate = Gate(tmp_path_factory.mktemp("nights"))
    ids = {"prompt_token_ids": [5, 6, 7], "expected_prompt_token_ids": [5, 6, 7]}
    case = {"name": "three", "max_new_tokens": 4, **ids}
    (gate.home / "a.json").write_text(
        json.dumps({"name": NAME, "hf_id": "model", "testcases": [case]})
    )
    shutil.copytree(small_model, gate.home / "model")
    night = [
        LAUNCH,
        "nightly",
        "a.json",
        "--backend",
        "cpu",
        "-n",
        "1,3",
        "--link-max-bytes",
        "8MiB",
    ]
    printed = [gate.command(night).exits(0).stdout for _ in range(2)]
    shutil.rmtree(gate.home / "model")
    gate("synth", "--like", small_model / "config.json", "--to", "model", "--seed", 9).exits(0)
    with open(shutil.copy(TPGATE, gate.home / "other"), "ab") as other:
        other.write(b"\0")
    fault = '[ "$OMPI_COMM_WORLD_SIZE" = 3 ] && set -- "$@" --inject scale:rank=1,layer=2'
    (gate.home / "wrapped").write_text(f'#!/bin/sh\n{fault}\nexec {gate.home}/other "$@"\n')
    (gate.home / "wrapped").chmod(0o755)
    red = gate.command([*night, "--tpgate", "wrapped"], env={"NCCL_DEBUG": "INFO"}).exits(1)
    red.folder = max((gate.home / "nights").iterdir())
    assert "since the pass" not in printed[1]
    return gate, red


def test_each_case_has_its_real_data_its_run_and_a_command_that_works(nights):
    gate, red = nights
    passed, failed = red.verdict["cases"]
    for case in (passed, failed):
        own = json.loads((red.folder / case["run_folder"] / "verdict.json").read_text())["cases"][0]
        for key in ["prompt_token_ids", "token_ids", "checks_run", "error_over_bound", "text"]:
            assert case[key] == own[key] != []
    assert "reproduce" not in passed and failed["reproduce"] == red.verdict["reproduce"]
    assert "layer 2" in gate.shell(failed["reproduce"]).exits(1).stdout


def test_it_says_what_changed_since_the_last_pass(nights):
    changes = [note for note in nights[1].verdict["notes"] if note.startswith("since the pass")]
    for what in ["of the weights", "of the logits", "the text", "`program`", "INFO and was WARN"]:
        assert any(what in change for change in changes), what
    assert not any(what in it for it in changes for what in ["`mpi`", "of the prompt"])


def test_one_job_of_each_world_size_tries_large_messages(nights):
    red = nights[1]
    runs = [red.folder / case["run_folder"] / "verdict.json" for case in red.verdict["cases"]]
    links = [json.loads(run.read_text())["ranks"][0]["link"] for run in runs]
    assert [max(it["elements"] for it in link) > 1 << 20 for link in links] == [False, True]


def test_the_page_has_heat_maps_trends_and_links_to_the_runs(nights, browse):
    page = browse(nights[1].folder, viewport={"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    failed = page.locator(".case").first
    assert "3 in the prompt, 4 new" in failed.inner_text() and "replay" in failed.inner_text()
    assert failed.locator("td.over").get_attribute("title").startswith("rank 1, layer 2")
    assert failed.locator("th.blamed").all_inner_texts() == ["rank 1"]
    assert "new failure" in page.locator("#changes").inner_text()
    dots = page.locator("#trends svg").first.locator("circle").all()
    assert [dot.get_attribute("class") for dot in dots] == ["pass", "pass", "fail"]
    first, _, last = (dot.bounding_box() for dot in dots)
    assert last["x"] > first["x"] and last["y"] < first["y"]
    failed.locator("a.run").click()
    assert "World size 3" in page.inner_text("body") and page.locator("#trends").count() == 0


def test_the_workflow_publishes_tonights_summary_and_no_older_one(nights, tmp_path):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["night"]["steps"]
    night, publish = (step["run"] for step in steps if "run" in step)
    shutil.copytree(nights[0].home / "nights", tmp_path / "tpgate-nights")

    def summary(name, night):
        (temporary := tmp_path / name).mkdir()
        env = {"HOME": str(tmp_path), "RUNNER_TEMP": str(temporary)}
        env |= {"GITHUB_STEP_SUMMARY": str(temporary / "summary")}
        env |= {"PATH": f"{RELEASE}:{os.environ['PATH']}"}
        done = [nights[0].command(["bash", "-ec", it], env=env).code for it in (night, publish)]
        return done, (temporary / "summary").read_text(), (temporary / "night/report.html").exists()

    codes, text, is_copied = summary("refused", night)
    assert (codes, is_copied) == ([2, 1], False) and "without a verdict" in text
    night = night.replace("manifests --backend cuda --worlds 1,2,4", "a.json --backend cpu -n 1")
    codes, text, is_copied = summary("ran", night)
    assert (codes, is_copied) == ([0, 0], True) and text.count("## tpgate: PASS") == 1


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflow_passes_actionlint():
    subprocess.run(["actionlint", WORKFLOW], check=True)
