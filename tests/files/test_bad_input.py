"""Bad input exits 2 with one message that names the cause, and no rank is left waiting.

The `data` tests of crates/manifest and crates/checkpoint check the message for each bad file. The
cases here are those that only a rank can detect, and one for each step at which a rank can refuse.
"""

import os

import pytest
import spoil
from gate import MPIRUN, TPGATE

WEIGHTS = "model.safetensors"


def short_weights(model):
    os.truncate(model / WEIGHTS, 50_000)


def template(text):
    return lambda model: (model / "chat_template.jinja").write_text(text)


def foreign_tokenizer(model):
    text = (model / "tokenizer.json").read_text()
    (model / "tokenizer.json").write_text(text.replace('"H":', '"H":900,"unused":'))


CHECKPOINTS = {
    "short weights": (short_weights, WEIGHTS, "truncated"),
    "template raises": (template("{{ raise_exception('no!') }}"), "no!"),
    "empty template": (template(""), "empty"),
    "foreign tokenizer": (foreign_tokenizer, "900", "263"),
}


@pytest.mark.parametrize("fault", CHECKPOINTS)
def test_a_broken_checkpoint_is_refused_on_three_ranks(gate, model, fault):
    damage, *words = CHECKPOINTS[fault]
    damage(model)
    done = gate.judged("run", "--model", model, "--prompt", "Hi", "--chat", ranks=3, timeout=30)
    done.refuses(*words)
    assert not (done.folder / "verdict.json").exists()


def test_a_run_on_more_ranks_than_query_heads_is_refused(gate, model):
    spoil.update(model / "config.json", num_attention_heads=2, head_dim=32, num_key_value_heads=1)
    gate("synth", "--like", model, "--to", "narrow").exits(0)
    narrow = gate.home / "narrow"
    done = gate.judged("run", "--model", narrow, "--prompt", "Hi", "--chat", ranks=3, timeout=30)
    done.refuses("2 query")
    assert not (done.folder / "verdict.json").exists()


def test_every_rank_exits_2(gate, model):
    (model / WEIGHTS).unlink()
    script = '"$0" run --model "$1" --prompt Hi --out out; echo "exit $?"'
    done = gate.command([*MPIRUN, "-n", 4, "sh", "-c", script, TPGATE, model], timeout=30)
    assert done.stdout.split("\n") == ["exit 2"] * 4 + [""]


@pytest.mark.parametrize(
    "case, fields, words",
    [
        ({"prompt": ""}, {}, ["`prompt`", "empty"]),
        ({"prompt": "a" * 40}, {"max_sequence_length": 32}, ["40", "32"]),
        ({"prompt": "a" * 30, "max_new_tokens": 9}, {"max_sequence_length": 32}, ["30", "32"]),
        ({"prompt": "a" * 41_000}, {}, ["41000", "40960"]),
        ({}, {"family": "qwen3_5"}, ["qwen3_5", "qwen3"]),
    ],
)
def test_a_case_that_does_not_fit_its_model_is_refused(gate, model, case, fields, words):
    path = spoil.manifest(model.parent, model, case=case, **fields)
    gate.judged("run", path, ranks=2, timeout=30).refuses(*words)


def test_coverage_refuses_a_bad_manifest_or_family_file(gate, tmp_path):
    spoil.manifest(tmp_path, "a/b", tensor_paralel_size=2)
    gate("coverage", ".").refuses("case.json", "did you mean `tensor_parallel_size`")
    spoil.manifest(tmp_path, "a/b")
    spoil.write(tmp_path / "family.json", {"schema": 1, "not_performance": {"case": " "}})
    gate("coverage", ".").refuses("without a reason")


def test_plan_refuses_a_config_that_it_cannot_run(gate, model):
    spoil.update(model / "config.json", hidden_act="gelu")
    gate("plan", "--model", model, "--world", 1).refuses("config.json", "hidden_act")


def test_another_engines_fp8_calibration_is_not_run(gate, model):
    home = model.parent / "family"
    spoil.manifest(home, model, "calibrated", quantization="fp8")
    assert gate.judged("run", home).code == 2
    spoil.manifest(home, model, "plain")
    done = gate.judged("run", home, ranks=2).exits(1)
    assert done.case["verdict"] == "not_run" and "fp8" in done.case["why"].lower()
    spoil.write(home / "family.json", {"schema": 1, "may_not_run": {"calibrated": "not ours"}})
    assert gate.judged("run", home, ranks=2).exits(0).case["verdict"] == "not_run"
