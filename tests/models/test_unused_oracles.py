"""A golden or a threshold that a user gave is either used or refused."""

import json
import shutil

import made
import pytest
from gate import TINY

CASE = dict(prompt="Hi", max_new_tokens=4)
TIER = ["--tier", "nightly"]


@pytest.fixture
def hi(tmp_path):
    shutil.copytree(TINY, tmp_path / "model")
    return made.manifest(tmp_path, "hi", tmp_path / "model", CASE)


def test_a_golden_that_is_shorter_than_the_run_judges_the_steps_that_it_has(gate, hi):
    longer = ["run", hi, *TIER, "--max-new-tokens", 8]
    done = gate.judged(*longer).exits(0)
    assert len(done.case["token_ids"]) == 8
    assert "only the first 4 of 8 generated tokens" in " ".join(done.verdict["notes"])

    def spoil(golden):
        step = golden["steps"][0]
        step["token"] = step["top"][0][0] = step["token"] ^ 1

    made.edit_json(hi.parent / "goldens/hi.json", spoil)
    gate.judged(*longer).blames("output", [], token_index=0)


def test_a_golden_pins_the_configs_maths_in_bf16(gate, hi):
    run = ["run", hi, *TIER, "--precision", "bf16"]
    gate.judged(*run).exits(0)
    made.edit_json(hi.parent / "model/config.json", lambda it: it.update(use_cache=False))
    gate.judged(*run).exits(0)
    config = hi.parent / "model/config.json"
    made.edit_json(config, lambda it: it.update(rope_theta=it["rope_theta"] / 2))
    assert "rope_theta" in gate.judged(*run, ranks=2).exits(1).cause["message"]


def test_a_renamed_golden_is_refused(gate, hi):
    count = len(gate.judged("run", hi).exits(0).case["prompt_token_ids"])
    made.edit_json(hi, lambda it: it["testcases"][0].update(expected_prompt_tokens=count))
    (hi.parent / "goldens/hi.json").rename(hi.parent / "goldens/hello.json")
    gate.judged("run", hi, *TIER).refuses("goldens/hello.json")


def test_a_golden_that_was_made_while_the_case_sampled_is_refused(gate, hi):
    made.manifest(hi.parent, "hi", hi.parent / "model", dict(CASE, do_sample=True))
    gate.judged("run", hi, *TIER).exits(0)
    made.manifest(hi.parent, "hi", hi.parent / "model", CASE, golden=False)
    gate.judged("run", hi, *TIER).refuses("goldens/hi.json")


def test_a_threshold_that_would_not_apply_is_refused(gate, hi):
    inside = json.dumps({"threshold_overrides": {"contract_ned_threshold": 0.1}})
    twice = inside.replace("0.1", '0.1, "contract_ned_threshold": 0.9')
    (hi.parent / "thresholds").mkdir()
    for name, text, named in [
        ("h1.json", inside, "thresholds/h1.json"),
        ("hi.json", '{"contract_ned_threshold": 0.1}', "contract_ned_threshold"),
        ("hi.json", twice, "contract_ned_threshold"),
    ]:
        file = hi.parent / "thresholds" / name
        file.write_text(text)
        gate.judged("run", hi).refuses(named)
        file.unlink()
