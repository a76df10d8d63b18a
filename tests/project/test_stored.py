"""What each release stored must open whole in this one. The files are never made again."""

import json
import shutil

import pytest
from gate import LAUNCH, ROOT

RELEASES = sorted((ROOT / "tests/stored").iterdir())
MODEL = ROOT / "manifests/synthetic/tiny-qwen3"
pytestmark = pytest.mark.parametrize("stored", RELEASES, ids=lambda it: it.name)


def essentials(verdict):
    """Messages may be reworded, and fields added."""
    place = ["check", "case", "ranks", "layer", "op", "chunk", "token_index"]
    result = ["name", "verdict", "prompt_token_ids", "token_ids", "logits_digest", "checks_run"]
    return (
        [verdict[key] for key in ["verdict", "world_size", "missing_ranks", "blamed_ranks"]],
        [[finding[key] for key in place] for finding in verdict["findings"]],
        [[case[key] for key in result] for case in verdict["cases"]],
    )


@pytest.mark.parametrize(("run", "code"), [("passed", 0), ("wrong", 1), ("killed", 1)])
def test_a_run_folder_gets_the_verdict_that_it_had(gate, stored, run, code):
    then = json.loads((stored / run / "verdict.json").read_text())
    assert essentials(gate.judged("check", stored / run).exits(code).verdict) == essentials(then)


def test_a_run_folder_replays_and_diffs(gate, stored):
    again = gate("replay", stored / "wrong", "--rank", 1, "--model", MODEL).exits(1)
    assert "the fault reproduces" in again.stdout
    gate("diff", stored / "passed", stored / "wrong").exits(1)


def test_a_manifest_its_golden_and_the_history_of_nights_are_still_used(gate, stored):
    shutil.copytree(stored / "nights", gate.home / "nights")
    night = [LAUNCH, "nightly", stored / "manifests", "--model", MODEL, "--backend", "cpu"]
    done = gate.command([*night, "--worlds", 3]).exits(0)
    assert "stored n3: fixed" in done.stdout and "not checked" not in done.stdout
