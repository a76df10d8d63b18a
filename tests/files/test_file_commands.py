"""`plan`, `synth`, `coverage` and `schema`, which need no MPI."""

import json

import jsonschema
import pytest
import spoil
from gate import ROOT

MANIFESTS = ROOT / "manifests"


def test_plan_deals_9_query_and_3_kv_heads_to_4_ranks(gate, model):
    spoil.update(model / "config.json", num_attention_heads=9, num_key_value_heads=3)
    table = gate("plan", "--model", model / "config.json", "--world", 4).exits(0).stdout
    heads = [line.split()[:3] for line in table.splitlines()[2:]]
    assert heads == [["0", "0-2", "0"], ["1", "3-4", "1"], ["2", "5-6", "1-2"], ["3", "7-8", "2"]]
    gate("plan", "--model", model, "--world", 10).refuses("10 ranks", "9 query heads")


def test_plan_counts_the_bytes_that_the_checkpoint_stores(gate, model):
    stored = (model / "model.safetensors").read_bytes()
    data = len(stored) - 8 - int.from_bytes(stored[:8], "little")
    plan = json.loads(gate("plan", "--model", model, "--world", 2, "--json").exits(0).stdout)
    norms = 2 * (2 * (32 + 32 + 16 + 16) + 32)  # Each rank holds a whole copy of the norms.
    assert plan["weight_bytes"] == data
    assert sum(rank["weight_bytes"] for rank in plan["ranks"]) == data + norms


def test_synth_uses_its_seed_and_replaces_no_checkpoint(gate, model, tmp_path):
    def weights(seed):
        gate("synth", "--like", model, "--to", f"seed {seed}", "--seed", seed).exits(0)
        return (tmp_path / f"seed {seed}" / "model.safetensors").read_bytes()

    assert weights(0) == (model / "model.safetensors").read_bytes() != weights(1)
    gate("synth", "--like", model, "--to", model).refuses("model.safetensors", "already there")


def test_our_own_manifests_are_covered_and_their_sizes_are_known(gate):
    report = gate("coverage", MANIFESTS).exits(0).stdout
    rows = {line.split()[0]: line.split()[1:4] for line in report.splitlines() if line}
    assert rows["qwen35-9b"] == ["premerge", "1", "included"]
    assert rows["qwen35-2b"] == ["nightly", "1", "excluded:"]
    assert "unknown size" not in report


@pytest.mark.parametrize(
    "notes, words",
    [
        ({}, '"case" is in neither'),
        ({"performance": ["case"], "not_performance": {"case": "slow"}}, '"case" is in both'),
        ({"performance": ["case"], "not_performance": {"gone": "slow"}}, '"gone" is stale'),
        ({"performance": ["case", "gone"]}, '"gone" is stale'),
        ({"performance": ["case"], "may_not_run": {"gone": "fp8"}}, '"gone" is stale'),
    ],
)
def test_an_undecided_manifest_or_a_stale_entry_fails(gate, tmp_path, notes, words):
    spoil.manifest(tmp_path, "a/b")
    spoil.write(tmp_path / "family.json", {"schema": 1, **notes})
    assert words in gate("coverage", ".").exits(1).stdout


def test_an_exclusion_counts_only_in_its_own_folder(gate, tmp_path):
    spoil.manifest(tmp_path / "one", "a/b")
    spoil.write(tmp_path / "two" / "family.json", {"schema": 1, "not_performance": {"case": "x"}})
    report = gate("coverage", ".").exits(1).stdout
    assert "one/family.json" in report and 'two/family.json: "case" is stale' in report


def test_each_tier_shows_its_cost(gate, tmp_path):
    counted = {"expected_prompt_tokens": 498, "determinism_reruns": 1}
    spoil.manifest(tmp_path, "a/Small-500M", "small", {"premerge": True, **counted})
    spoil.manifest(tmp_path, "a/Large-9B-Chat", "large", counted)
    spoil.write(tmp_path / "family.json", {"schema": 1, "performance": ["small", "large"]})
    rows = [line.split() for line in gate("coverage", ".").exits(0).stdout.splitlines()]
    assert ["premerge", "1", "1", "1,000", "0.50B", "1.00"] in rows
    assert ["nightly", "2", "2", "2,000", "9.50B", "19.00"] in rows


def test_a_weak_case_is_flagged_and_does_not_fail_coverage(gate, tmp_path):
    spoil.manifest(tmp_path, "a/b", case={"prompt": "a " * 300})
    spoil.write(tmp_path / "family.json", {"schema": 1, "performance": ["case"]})
    assert "all alike" in gate("coverage", ".").exits(0).stdout


def published(name):
    return json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text())


@pytest.mark.parametrize("name", ["manifest", "verdict"])
def test_the_published_schema_is_current(gate, name):
    made = json.loads(gate("schema", name).exits(0).stdout)
    assert made == published(name), f"run: tpgate schema {name} > schemas/{name}.schema.json"


def test_the_manifest_schema_takes_our_manifests_and_refuses_a_misspelt_oracle():
    validator = jsonschema.Draft202012Validator(published("manifest"))
    ours = [path for path in MANIFESTS.glob("*/*.json") if path.name != "family.json"]
    assert len(ours) > 10
    for path in ours:
        validator.validate(json.loads(path.read_text()))
    assert not validator.is_valid({"testcases": [{"name": "a", "expected_answer": ["x"]}]})


@pytest.mark.parametrize("fault, code", [([], 0), (["--inject", "scale:rank=1,by=2"], 1)])
def test_the_verdict_schema_takes_real_verdicts(gate, fault, code):
    verdict = gate.judged("--case", "chat", *fault, ranks=3).exits(code).verdict
    jsonschema.validate(verdict, published("verdict"))
