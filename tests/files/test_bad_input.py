"""Bad input exits 2 with one message that names the cause, and no rank is left waiting."""

import os

import pytest
import spoil
from gate import MPIRUN, TPGATE

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NORM = "model.norm.weight"


def config(**fields):
    return lambda model: spoil.update(model / "config.json", **fields)


def remove(name):
    return lambda model: (model / name).unlink()


def truncate(name, size):
    return lambda model: os.truncate(model / name, size)


def replace(name, text):
    return lambda model: (model / name).write_text(text)


def tensor(change):
    return lambda model: spoil.header(model, lambda table, _: change(table))


def index(target):
    def point(model):
        (model / WEIGHTS).rename(model.parent / "outside.safetensors")
        spoil.write(model / INDEX, {"weight_map": {NORM: target.format(model.parent)}})

    return point


def dangling(model):
    (model / "generation_config.json").unlink()
    (model / "generation_config.json").symlink_to("../blobs/gone")


def pipe(model):
    (model / WEIGHTS).unlink()
    os.mkfifo(model / WEIGHTS)


def untemplated(model):
    (model / "chat_template.jinja").unlink()


def foreign_tokenizer(model):
    text = (model / "tokenizer.json").read_text()
    (model / "tokenizer.json").write_text(text.replace('"H":', '"H":900,"unused":'))


LFS = "version https://git-lfs.github.com/spec/v1\n"
CHECKPOINTS = {
    "no config": (remove("config.json"), "config.json", "missing"),
    "no weights": (remove(WEIGHTS), WEIGHTS, "missing"),
    "no tokenizer": (remove("tokenizer.json"), "tokenizer.json", "missing"),
    "no template": (untemplated, "chat_template", "plain prompt"),
    "short config": (truncate("config.json", 40), "config.json", "line 2 column"),
    "short weights": (truncate(WEIGHTS, 50_000), WEIGHTS, "truncated"),
    "short tokenizer": (truncate("tokenizer.json", 99), "tokenizer.json", "column"),
    "lfs pointer": (replace(WEIGHTS, LFS), WEIGHTS, "Git LFS"),
    "dangling link": (dangling, "generation_config.json", "cannot read"),
    "pipe": (pipe, WEIGHTS, "not a regular file"),
    "wrong shape": (config(intermediate_size=96), "gate_proj.weight", "[64, 32]", "[96, 32]"),
    "absent tensor": (tensor(lambda table: table.update(x=table.pop(NORM))), NORM, "missing"),
    "integer tensor": (tensor(lambda table: table[NORM].update(dtype="I16")), NORM, "I16"),
    "unused tensor": (lambda model: spoil.add_tensor(model, "model.extra"), "model.extra"),
    "index upwards": (index("../outside.safetensors"), INDEX, "outside the checkpoint"),
    "index absolute": (index("{}/outside.safetensors"), INDEX, "outside the checkpoint"),
    "absent shard": (index("part-2.safetensors"), "part-2.safetensors", "missing"),
    "moe": (config(model_type="qwen3_moe", num_experts=8), "MoE"),
    "vision": (config(model_type="vit", patch_size=16), "vision", '"vit"'),
    "few heads": (config(num_attention_heads=2, head_dim=32, num_key_value_heads=1), "2 query"),
    "bad end token": (replace("generation_config.json", '{"eos_token_id": "x"}'), "eos_token_id"),
    "broken template": (replace("chat_template.jinja", "\n{% if %}"), "chat_template.jinja", "2"),
    "template raises": (replace("chat_template.jinja", "{{ raise_exception('no!') }}"), "no!"),
    "empty template": (replace("chat_template.jinja", ""), "empty"),
    "foreign tokenizer": (foreign_tokenizer, "900", "263"),
}


@pytest.mark.parametrize("fault", CHECKPOINTS)
def test_a_broken_checkpoint_is_refused_on_three_ranks(gate, model, fault):
    damage, *words = CHECKPOINTS[fault]
    damage(model)
    if fault == "few heads":
        narrow = model.parent / "narrow"
        gate("synth", "--like", model, "--to", narrow).exits(0)
        model = narrow
    done = gate.judged("run", "--model", model, "--prompt", "Hi", "--chat", ranks=3, timeout=30)
    done.refuses(*words)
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


@pytest.mark.parametrize(
    "case, fields, words",
    [
        ({"expected_answer": ["x"]}, {}, ["line", "did you mean `expected_answers`"]),
        ({}, {"tensor_paralel_size": 2}, ["did you mean `tensor_parallel_size`"]),
        ({}, {"precision": "int8"}, ["`precision`", "line", "bf16"]),
        ({}, {"task": "speech"}, ["`task`", "embedding"]),
        ({}, {"schema": 2}, ["`schema`", "upgrade"]),
        ({}, {"prefill_chunk": 0}, ["`prefill_chunk`"]),
        ({}, {"testcases": []}, ["`testcases`", "empty"]),
        ({"max_new_tokens": "ten"}, {}, ["`testcases[0].max_new_tokens`", "line"]),
        ({"top_p": 0}, {}, ["`top_p`"]),
        ({"expected_answers": [" "]}, {}, ["`expected_answers`", "checks nothing"]),
        ({"prompt_repeat": {"text": "a", "count": 2}}, {}, ["exactly one"]),
        ({"expected_answers": ["x"]}, {"task": "embedding"}, ["embedding has no text"]),
    ],
)
def test_a_manifest_is_refused_by_file_and_field(gate, model, case, fields, words):
    spoil.manifest(model.parent, model, case=case, **fields)
    gate("coverage", ".").refuses("case.json", *words)


@pytest.mark.parametrize(
    "file, value, words",
    [
        ("thresholds", {"threshold_overrides": {"contract_ned_treshold": 0.1}}, ["did you mean"]),
        ("thresholds", {"threshold_overrides": {"contract_ned_threshold": 1}}, ["could miss"]),
        ("thresholds", {"contract_ned_threshold": 0.1}, ["threshold_overrides"]),
        ("goldens", {"schema": 2}, ["upgrade"]),
        ("goldens", {"schema": 1}, ["missing field"]),
    ],
)
def test_a_broken_oracle_is_refused_and_never_dropped(gate, model, file, value, words):
    spoil.manifest(model.parent, model)
    spoil.write(model.parent / file / "case.json", value)
    gate("coverage", ".").refuses(f"{file}/case.json", *words)


@pytest.mark.parametrize(
    "fields, word",
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True, "sliding_window": 8}, "sliding"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 3}}, "alpha"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"model_type": "gemma"}, "no family claims"),
        ({"model_type": "qwen3_5", "output_gate_type": "sigmoid"}, "qwen3_8"),
    ],
)
def test_an_option_that_changes_the_maths_is_refused_by_name(gate, model, fields, word):
    spoil.update(model / "config.json", **fields)
    gate("plan", "--model", model, "--world", 1).refuses("config.json", word)


def test_another_engines_fp8_calibration_is_not_run(gate, model):
    home = model.parent / "family"
    spoil.manifest(home, model, "calibrated", quantization="fp8")
    assert gate.judged("run", home).code == 2
    spoil.manifest(home, model, "plain")
    done = gate.judged("run", home, ranks=2).exits(1)
    assert done.case["verdict"] == "not_run" and "fp8" in done.case["why"].lower()
    spoil.write(home / "family.json", {"schema": 1, "may_not_run": {"calibrated": "not ours"}})
    assert gate.judged("run", home, ranks=2).exits(0).case["verdict"] == "not_run"
