"""`tpgate golden`, and what a run does with its goldens."""

import json
import shutil
import sys

import made
import pytest
import torch
import transformers
from gate import ROOT
from made import make_golden

CASE = dict(prompt="Once upon a time", max_new_tokens=6)


@pytest.fixture
def model(tmp_path):
    made.create(tmp_path / "model", made.dense("qwen3", 4, 2))
    return tmp_path / "model"


def golden_of(manifest, name=None):
    return json.loads((manifest.parent / "goldens" / f"{name or manifest.stem}.json").read_text())


def tokens(golden):
    return [step["token"] for step in golden["steps"]]


def test_the_built_in_goldens_are_what_transformers_makes_today(gate, tmp_path):
    stored = ROOT / "crates/runtime/src/builtin/suite.json"
    gate("synth", "--like", stored.with_name("config.json"), "--to", "model").exits(0)
    fresh = tmp_path / "suite.json"
    shutil.copy(stored, fresh)
    assert make_golden.main([str(fresh), "--model", str(tmp_path / "model")]) == 0
    for case in json.loads(stored.read_text())["testcases"]:
        old, new = golden_of(stored, case["name"]), golden_of(fresh, case["name"])
        for key in ["prompt_token_ids", "text", "digests", "precision"]:
            assert old[key] == new[key]
        assert tokens(old) == tokens(new)
        for before, now in zip(old["steps"], new["steps"], strict=True):
            assert dict(before["top"]) == pytest.approx(dict(now["top"]), abs=1e-4)


def test_a_golden_has_the_tokens_of_generate_and_a_run_has_them_too(gate, model, tmp_path):
    case = dict(CASE, max_new_tokens=12, repetition_penalty=1.8)
    path = made.manifest(tmp_path, "penalty", model, case, task="text_continuation")
    prompt = torch.tensor([golden_of(path)["prompt_token_ids"]])
    generate = transformers.AutoModelForCausalLM.from_pretrained(model).generate
    wanted, plain = (
        generate(prompt, max_new_tokens=12, repetition_penalty=penalty)[0, -12:].tolist()
        for penalty in [1.8, 1.0]
    )
    assert tokens(golden_of(path)) == wanted != plain
    assert gate.judged("run", path, ranks=2).exits(0).case["token_ids"] == wanted


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_ends_with_the_configured_token(gate, model, tmp_path, file):
    free = tokens(golden_of(made.manifest(tmp_path, "free", model, CASE)))
    assert len(set(free[:3])) == 3
    # The config's token would end it earlier, but generation_config.json takes priority.
    made.edit_json(model / "config.json", lambda it: it.update(eos_token_id=free[0]))
    made.edit_json(model / file, lambda it: it.update(eos_token_id=[3, free[2]]))
    path = made.manifest(tmp_path, "ends", model, CASE)
    assert gate.judged("run", path).exits(0).case["token_ids"] == free[:3]
    assert tokens(golden_of(path)) == free[:3]


def test_a_bad_copy_that_all_ranks_share_misses_the_goldens_digests(gate, model, tmp_path):
    path = made.manifest(tmp_path, "case", model, CASE)
    name = "model.layers.1.mlp.up_proj.weight"
    made.edit_tensors(model, lambda tensors: tensors[name][0, :1].mul_(1.0001))
    cause = gate.judged("run", path, ranks=2).exits(1).cause
    assert cause["check"] == "weights" and name in cause["message"]


def test_a_template_that_all_ranks_share_misses_the_goldens_prompt(gate, model, tmp_path):
    path = made.manifest(tmp_path, "case", model, dict(CASE, use_chat_template=True))
    (model / "chat_template.jinja").write_text(made.CHAT.replace("you:", "YOU:"))
    assert gate.judged("run", path, ranks=2).exits(1).cause["check"] == "prompt"


@pytest.mark.parametrize("task", ["text_generation", "embedding"])
def test_wrong_maths_that_all_ranks_share_misses_the_goldens_output(gate, model, tmp_path, task):
    path = made.manifest(tmp_path, "case", model, CASE, task=task)
    gate.judged("run", path, ranks=2).exits(0)
    made.edit_json(model / "config.json", lambda it: it["rope_parameters"].update(rope_theta=9e3))
    assert "rope_theta" in gate.judged("run", path, ranks=2).exits(1).cause["message"]
    # A golden of version 1 has no config, so only its output can show the difference.
    as_version_1 = {"schema": 1, "config": None, "eos_token_ids": None}
    made.edit_json(tmp_path / "goldens/case.json", lambda it: it.update(as_version_1))
    gate.judged("run", path, ranks=2).blames("output", [])


def test_a_stored_head_counts_unless_it_is_the_tied_embedding(gate, model, tmp_path):
    made.edit_json(model / "config.json", lambda it: it.update(tie_word_embeddings=True))
    own = made.manifest(tmp_path, "own", model, CASE)
    gate.judged("run", own).exits(0)
    embedding = "model.embed_tokens.weight"
    made.edit_tensors(model, lambda it: it.update({"lm_head.weight": it[embedding].clone()}))
    tied = made.manifest(tmp_path, "tied", model, CASE)
    gate.judged("run", tied).exits(0)
    assert ["lm_head.weight" in golden_of(it)["digests"] for it in [own, tied]] == [True, False]


def test_a_hostile_name_stays_in_the_goldens_folder_and_is_found(gate, model, tmp_path):
    path = made.manifest(tmp_path, "case", model, dict(CASE, name="../a b\n.é"))
    assert [file.name for file in tmp_path.glob("goldens/*")] == ["%2E.%2Fa%20b%0A.%C3%A9.json"]
    gate.judged("run", path, "--tier", "nightly").exits(0)


def test_the_script_refuses_in_one_line_and_invents_no_tensor(model, tmp_path, capsys):
    path = made.manifest(tmp_path, "case", model, CASE, golden=False)
    assert make_golden.main([str(path), "--case", "other"]) == 2
    assert capsys.readouterr().err == "error: the manifests have no case 'other'\n"
    made.edit_tensors(model, lambda tensors: tensors.pop("model.norm.weight"))
    assert make_golden.main([str(path)]) == 2
    assert "`model.norm.weight` is missing" in capsys.readouterr().err
    assert not (tmp_path / "goldens").exists()


def test_a_golden_in_another_precision_than_its_case_asks_for_is_refused(gate, model, tmp_path):
    path = made.manifest(tmp_path, "case", model, dict(CASE, reference_precision="BFloat16"))
    gate.judged("run", path).exits(0)
    made.manifest(tmp_path, "case", model, dict(CASE, reference_precision="fp32"), golden=False)
    gate.judged("run", path).refuses("goldens/case.json", "bf16", "reference_precision")


@pytest.mark.long
def test_the_printed_command_makes_the_golden_without_a_checkout(gate, model):
    (folder := gate.home / "my manifests").mkdir()
    cases = [dict(CASE, name=name) for name in ["-one", "two"]]
    (folder / "a.json").write_text(json.dumps({"hf_id": str(model), "testcases": cases}))
    (gate.home / "torch.py").write_text("raise SystemExit('a file of the user was imported')")
    red = gate.judged("run", folder, "--case=-one", "--tier", "nightly").exits(1)
    command = red.cause["message"].split("make one with: ")[1]
    gate.shell(f"PYTHON={sys.executable} {command}").exits(0)
    assert len(list((folder / "goldens").iterdir())) == 1
    gate.judged("run", folder, "--case=-one", "--tier", "nightly").exits(0)


def test_golden_says_which_python_lacks_what(gate, model):
    (gate.home / "a.json").write_text(json.dumps({"hf_id": str(model), "testcases": []}))
    gate.command([sys.executable, "-m", "venv", "--without-pip", "bare"]).exits(0)
    gate("golden", ".", env={"PYTHON": "bare/bin/python"}).refuses("torch", "pip install")
    gate("golden", "a.json", env={"PYTHON": "absent"}).refuses("absent", "PYTHON")
