"""Checkpoints and prompts as people have them give transformers' ids and logits."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import made
import pytest
import torch
import transformers
import varied
from gate import TINY
from safetensors.torch import load_file

EDITS = json.loads(Path(__file__).with_name("ordinary_checkpoints.json").read_text())
HELLO = {"prompt": "Hello there", "max_new_tokens": 2}
DATED = "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def merge(path, keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def run(gate, model, case, *flags, golden=False, **fields):
    path = made.manifest(gate.home, "one", model, case, golden=golden, **fields)
    return gate.judged("run", path, "--precision", "fp32", "--save-logits", *flags)


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit["name"])
def test_an_edited_checkpoint_gives_the_recorded_ids_and_logits(gate, model, edit):
    for name, keys in edit.get("merge", {}).items():
        merge(model / name, keys)
    for name, text in edit.get("write", {}).items():
        (model / name).write_text(text)
    if edit.get("vocab_and_merges"):
        made.save_as_vocab_and_merges(model)
    done = run(gate, model, edit["case"] | {"max_new_tokens": 1}, "--tier=nightly", golden=True)
    assert done.exits(0).case["prompt_token_ids"] == edit["prompt_token_ids"]
    wanted = torch.tensor(edit["first_logits"])
    assert torch.allclose(made.saved(done, "one")[0, :8], wanted, atol=1e-4)


def test_legacy_decides_whether_a_space_follows_a_special_token(gate, tmp_path):
    model, counts = tmp_path / "model", []
    made.create(model, made.dense("llama", 2, 1, vocab_size=varied.VOCAB))
    (model / "tokenizer.json").write_text(varied.trained("prepend"))
    for legacy in [True, False]:
        settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
        done = run(gate, model, HELLO | {"prompt": "a</s>?"}, "--tier=nightly", golden=True)
        counts.append(len(done.exits(0).case["prompt_token_ids"]))
    assert counts == [4, 3]


def test_mistral_without_a_window_runs(gate, tmp_path):
    made.create(tmp_path / "model", made.dense("mistral", 4, 2, sliding_window=None))
    run(gate, tmp_path / "model", HELLO, "--tier=nightly", golden=True, family="mistral").exits(0)


def test_a_tied_checkpoint_may_store_only_its_head(gate, model):
    merge(model / "config.json", {"tie_word_embeddings": True})
    made.edit_tensors(model, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    run(gate, model, HELLO, "--tier=nightly", golden=True).exits(0)
    merge(model / "config.json", {"tie_word_embeddings": False})
    run(gate, model, HELLO).refuses("embed_tokens", "missing")


@pytest.mark.parametrize("prefix", ["model.language_model.visual", "visual", "vision_model"])
def test_vision_weights_are_skipped_under_any_usual_prefix(gate, tmp_path, prefix):
    made.qwen3_5_with_vision(tmp_path / "model")

    def rename(tensors):
        for name in [name for name in tensors if ".visual." in name]:
            tensors[f"{prefix}.{name.partition('.visual.')[2]}"] = tensors.pop(name)

    made.edit_tensors(tmp_path / "model", rename)
    run(gate, tmp_path / "model", HELLO, "--tier=nightly", golden=True).exits(0)


@pytest.mark.parametrize("golden_has_its_date", [True, False])
def test_a_template_that_prints_the_date_gets_the_goldens(gate, model, golden_has_its_date):
    (model / "chat_template.jinja").write_text(DATED)
    path = made.manifest(gate.home, "one", model, HELLO | {"use_chat_template": True})
    then = datetime.now() - timedelta(days=40)
    text = f"{then:%d %b %Y} Hello there"
    case = {"name": "one", "prompt": text, "max_new_tokens": 2}
    old = made.make_golden.Reference(model, "fp32", embeds=False).golden(case)
    old["made_at"] = then.isoformat() if golden_has_its_date else None
    (gate.home / "goldens/one.json").write_text(json.dumps(old))
    done = gate.judged("run", path, "--tier=nightly", ranks=2).exits(0)
    assert done.case["prompt_token_ids"] == old["prompt_token_ids"]
    (model / "chat_template.jinja").write_text(DATED + "!")
    gate.judged("run", path, "--tier=nightly").blames("prompt", [0])


def test_ranks_in_different_time_zones_render_the_same_date(gate, model):
    (model / "chat_template.jinja").write_text(DATED)
    flags = ["run", "--model", model, "--chat", "--prompt", "Hi"]
    gate.apart((["-x", "TZ=AAA-14"], flags), (["-x", "TZ=BBB+12"], flags)).exits(0)


def test_a_prompt_of_ids_needs_no_tokenizer(gate, model):
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        (model / name).unlink()
    case = {"prompt_token_ids": [5, 262, 0], "max_new_tokens": 2}
    done = run(gate, model, case, "--tier=nightly", golden=True).exits(0)
    assert done.case["prompt_token_ids"] == [5, 262, 0]
    run(gate, model, case | {"prompt_token_ids": [263]}).refuses("`prompt_token_ids`", "263")
    run(gate, model, HELLO).refuses("tokenizer.json", "save_pretrained")


def test_check_counts_a_conversation(gate, model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    path = made.manifest(gate.home, "one", model, {"messages": messages}, golden=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    count = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    for tokens, code in [(count, 0), (count + 1, 1)]:
        log = f"[trtmc.prefill] tokens={tokens} launches=1 max_chunk={tokens}\n"
        gate("check", "-", "--manifest", path, stdin=log).exits(code)


@pytest.mark.long
def test_pickled_weights_are_refused_with_a_command_that_converts_them(gate, model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    done = run(gate, model, HELLO)
    done.refuses("model.safetensors", "pytorch_model.bin")
    command = done.stderr.partition("convert those with: ")[2].splitlines()[0]
    gate.shell(command.replace("FOLDER", str(model))).exits(0)
    run(gate, model, HELLO).exits(0)


def test_a_case_may_not_reach_where_the_maths_would_change(gate, model):
    keys, word = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"
    merge(model / "config.json", keys | {"max_position_embeddings": 11})
    run(gate, model, HELLO, max_sequence_length=99).refuses(word, "position 11")
    run(gate, model, HELLO | {"max_new_tokens": 1}, golden=True, max_sequence_length=99).exits(0)


def test_trtmcs_counts_and_cache_budget_hold_in_a_run(gate, tmp_path):
    made.create(tmp_path / "model", made.dense("llama", 4, 2))
    # The tokenizer adds a BOS to the 11 bytes, and a row of the cache is 512 bytes in fp32.
    case = HELLO | {"reference_backend": "invariant_only", "expected_prompt_tokens": 11}
    case |= {"kv_cache_size": "16384", "expected_kv_cache_rows": 32}
    case |= {"expected_prefill_chunk_limit": 5, "expected_prefill_chunks": 3}
    older = {"family": "llama", "max_cache_length": 256}
    run(gate, tmp_path / "model", case, "--tier=nightly", **older).exits(0)
    for wrong, check in [
        ({"expected_prompt_tokens": 12}, "prompt"),
        ({"minimum_prompt_tokens": 12}, "prompt"),
        ({"expected_runtime_prefill_tokens": 11}, "prompt"),
        ({"kv_cache_size": "32768"}, "chunks"),
    ]:
        run(gate, tmp_path / "model", case | wrong, **older).blames(check, [0])


def test_a_golden_of_an_older_manifest_has_its_template_and_precision(gate, model):
    case = {"prompt": "Hi", "reference_family": "chat_qwen3_posttrained"}
    older = {"task_strategy": "text_generation_causal", "precision": "fp16"}
    done = run(gate, model, case, "--tier=nightly", golden=True, **older).exits(0)
    assert done.case["prompt_token_ids"][0] == 261 and len(done.case["token_ids"]) == 30
