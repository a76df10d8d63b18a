"""`tpgate audit` on transformers, while compressed-tensors quantises each projection's input."""

import shutil

import made
import pytest
import torch
import transformers
from compress import compress, scheme
from test_audit_transformers import IDS, audited
from tpgate_tap import Tap

FP8_GROUPS = scheme("FP8_DYNAMIC")
FP8_GROUPS.input_activations = scheme("FP8_BLOCK").input_activations.model_copy(
    update={"group_size": 32}
)
SCHEMES = {
    "NVFP4": scheme("NVFP4"),
    "W8A8": scheme("W8A8"),
    "FP8 by token": scheme("FP8_DYNAMIC"),
    "FP8 by group": FP8_GROUPS,
    "W4A16": scheme("W4A16", group_size=32),
}


def load(gate, own):
    config = made.dense("qwen3", 8, 2, hidden_size=128, intermediate_size=256)
    made.create(folder := gate.home / "model", config, torch.bfloat16)
    compress(folder, {"group_0": own})
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def answer(model):
    return lambda: model.generate(IDS, max_new_tokens=4)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_clean_engine_passes_and_a_factor_on_a_partial_is_named(gate, name):
    model = load(gate, SCHEMES[name])
    done = audited(gate, model, answer(model)).exits(0)
    assert ("activations were quantised" in done.stdout) == (name != "W4A16")
    model.model.layers[1].mlp.down_proj.weight.data *= 1.1 if name == "NVFP4" else 1.02
    audited(gate, model, answer(model)).blames("parity", [0], layer=1, op="mlp")


def test_a_doubled_scale_of_activations_is_named(gate):
    model = load(gate, SCHEMES["NVFP4"])
    for projection in (model.model.layers[1].mlp.gate_proj, model.model.layers[1].mlp.up_proj):
        projection.register_forward_hook(lambda _, __, product: 2 * product)
    done = audited(gate, model, answer(model)).blames("parity", [0], layer=1, op="mlp")
    assert "the scale of the quantised activations is 2 times" in done.cause["message"]


def test_an_engine_that_quantises_without_saying_so_fails(gate):
    model = load(gate, SCHEMES["NVFP4"])
    answer(model)()
    del model.config.quantization_config
    audited(gate, model, answer(model)).blames("parity", [0], layer=0, op="attention")


def test_static_scales_and_a_missing_scale_are_refused_by_name(gate):
    model = load(gate, scheme("FP8"))
    audited(gate, model, answer(model)).refuses("q_proj` is quantised in a way that is not")
    shutil.rmtree(gate.home / "model")
    model = load(gate, SCHEMES["NVFP4"])
    name = "model.layers.1.mlp.up_proj.input_global_scale"
    made.edit_tensors(gate.home / "model", lambda tensors: tensors.pop(name))
    audited(gate, model, answer(model)).refuses(f"`{name}` is missing")


def test_diff_refuses_what_it_would_take_for_a_fault(gate):
    model = load(gate, SCHEMES["W8A8"])
    first, second = (audited(gate, model, answer(model)).recording for _ in range(2))
    gate("diff", first, second).refuses("quantises its activations", "`tpgate audit`")


def test_its_cache_alone_is_not_recorded(gate, caplog):
    with Tap(load(gate, SCHEMES["W8A8"]), gate.home / "run", cache_only=True):
        assert "quantises its activations" in caplog.text
    assert "quantises its activations" in gate.judged("audit", "run").exits(1).cause["message"]
