"""Quantised checkpoints as their own libraries write them, sharded, against transformers."""

import json
import shutil

import made
import pytest
import torch
import written
from test_experts import change, drop

DOWN, OUT = "model.layers.0.mlp.down_proj.weight", "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    written.write_manifests(home := tmp_path_factory.mktemp("libraries"), golden=True)
    return home


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_fp32_logits_are_those_of_the_weights_that_the_library_unpacks(gate, manifests, world):
    done = gate.judged("run", manifests, "--save-logits", ranks=world).exits(0)
    errors = written.errors(done)
    print(errors)
    assert all(it <= 1e-4 for it in errors.values()), errors
    assert all("output" in made.case_of(done, name)["checks_run"] for name in errors)


@pytest.mark.parametrize("name", written.FOLDERS)
def test_a_golden_is_of_those_weights_too(manifests, name):
    top = json.loads((manifests / f"goldens/{name}.json").read_text())["steps"][0]["top"]
    right = written.right(name)["logits"]
    assert [it for _, it in top] == pytest.approx([right[id] for id, _ in top], abs=2e-5)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("w4a16-reordered", "ignore_g_idx"), ("nvfp4", "split_block"), ("mxfp8", "fused_scale")],
)
def test_a_wrong_scale_on_one_rank_is_named(gate, manifests, name, fault):
    flags = ["--case", name, "--inject", f"{fault}:rank=1,layer=0"]
    gate.judged("run", manifests, *flags, ranks=3).blames("weights", [1], layer=0)


def copy_of(gate, name):
    return shutil.copytree(written.FOLDERS[name], gate.home / "model")


def refused(gate, model, *words):
    made.save_tokenizer(model)
    gate.judged("--model", model, "--prompt", "Hi").refuses(*words)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("w4a16-reordered", drop(f"{DOWN}_scale"), [f"`{DOWN}_scale` is missing"]),
        ("w4a16-reordered", drop(f"{DOWN}_zero_point"), [f"`{DOWN}_zero_point` is missing"]),
        ("w4a16-reordered", drop(f"{DOWN}_g_idx"), [f"`{DOWN}_g_idx` is missing"]),
        ("w4a16-mixed", drop(f"{OUT}_zero_point"), [f"`{OUT}_zero_point` is missing"]),
        ("w4a16-mixed", change(f"{DOWN}_packed", lambda it: it[:, :20]), ["calls for [64, 40]"]),
        ("w8a16", change(f"{DOWN}_zero_point", lambda it: it[1:]), ["point` has shape [15, 1]"]),
        ("w8a8", change(f"{DOWN}_scale", lambda it: it[1:]), [f"`{DOWN}_scale` has shape [63, 1]"]),
        ("w8a8", change(DOWN, lambda it: it.short()), [f"`{DOWN}` is I16", "W8A8", "NVFP4"]),
        ("nvfp4", drop(f"{DOWN}_global_scale"), [f"`{DOWN}_global_scale` is missing"]),
        ("nvfp4-modelopt", drop(f"{DOWN}_scale_2"), [f"`{DOWN}_scale_2` is missing"]),
        ("mxfp4", change(f"{DOWN}_scale", torch.Tensor.float), [f"`{DOWN}_scale` is F32"]),
    ],
)
def test_a_missing_or_wrong_part_is_refused_by_name(gate, name, damage, words):
    made.edit_tensors(model := copy_of(gate, name), damage)
    refused(gate, model, "model.safetensors", *words)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("symmetric", True, "weight_zero_point` has no place"),
        ("actorder", "weight", 'weight_g_idx` reorders the columns, and `actorder` is not "group"'),
        ("num_bits", 8, "weight_packed` has shape"),
        ("type", "float", "`symmetric` is false"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(gate, key, value, words):
    def edit(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"][key] = value

    made.edit_json((model := copy_of(gate, "w4a16-reordered")) / "config.json", edit)
    refused(gate, model, words)


def test_modelopts_settings_may_be_in_its_own_file_alone(gate):
    model = copy_of(gate, "nvfp4-modelopt-mixed")
    made.edit_json(model / "config.json", lambda config: config.pop("quantization_config"))
    made.save_tokenizer(model)
    right = written.right("nvfp4-modelopt-mixed")
    flags = ["--prompt", right["prompt"], "--max-new-tokens", 1, "--precision", "fp32"]
    done = gate.judged("--model", model, *flags, "--save-logits").exits(0)
    assert made.distance(made.saved(done, "prompt"), torch.tensor([right["logits"]])) <= 1e-4
    assert "the weights are in FP8 and NVFP4" in done.stdout
