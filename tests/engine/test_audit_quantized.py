"""`tpgate audit` on transformers, while compressed-tensors quantises each projection's input."""

import contextlib

import made
import pytest
import torch
import transformers
from compress import compress, scheme
from test_audit_cache import IDS as MANY
from test_audit_transformers import IDS, audited
from test_pack_recording import assert_replays

FP8_GROUPS = scheme("FP8_DYNAMIC")
FP8_GROUPS.input_activations = scheme("FP8_BLOCK").input_activations.model_copy(
    update={"group_size": 32}
)
SCHEMES = {
    "NVFP4": scheme("NVFP4"),
    "W8A8": scheme("W8A8"),
    "FP8 by token": scheme("FP8_DYNAMIC"),
    "FP8 by group": FP8_GROUPS,
    "FP8 by tensor": scheme("FP8"),
    "W4A16": scheme("W4A16", group_size=32),
}


@pytest.fixture(autouse=True)
def without_compiling():
    """The library would compile its rounding to FP4."""
    with torch.compiler.set_stance("force_eager"):
        yield


def load(gate, own, dtype=torch.bfloat16):
    config = made.dense("qwen3", 8, 2, hidden_size=128, intermediate_size=256)
    made.create(folder := gate.home / "model", config, dtype)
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


def test_a_missing_scale_is_refused_by_name(gate):
    model = load(gate, SCHEMES["NVFP4"])
    name = "model.layers.1.mlp.up_proj.input_global_scale"
    made.edit_tensors(gate.home / "model", lambda tensors: tensors.pop(name))
    audited(gate, model, answer(model)).refuses(f"`{name}` is missing")


def test_diff_refuses_what_it_would_take_for_a_fault(gate):
    model = load(gate, SCHEMES["W8A8"])
    first, second = (audited(gate, model, answer(model)).recording for _ in range(2))
    gate("diff", first, second).refuses("quantises its activations", "`tpgate audit`")


@pytest.mark.parametrize(("name", "factor"), [("W8A8", 1.05), ("NVFP4", 1.3)])
def test_its_cache_alone_passes_and_names_a_factor(gate, name, factor):
    model = load(gate, SCHEMES[name])
    audited(gate, model, lambda: model(MANY), cache_only=True).exits(0)
    model.model.layers[0].mlp.down_proj.weight.data *= factor
    done = audited(gate, model, lambda: model(MANY), cache_only=True)
    assert_replays(gate, done.blames("parity", [0], layer=0, op="mlp"))


def own_run(gate, *flags, ranks=3):
    words = ["--model", "model", "--prompt", "Rivers run to the sea.", "--max-new-tokens", 2]
    return gate.judged(*words, "--save-logits", *flags, ranks=ranks)


@pytest.mark.parametrize("name", ["NVFP4", "FP8 by token", "FP8 by tensor"])
def test_run_quantises_as_transformers_does_when_it_is_asked(gate, name):
    """INT8 is left out, since tpgate divides by 127 as vLLM does, and the library by 127.5."""
    model = load(gate, SCHEMES[name], torch.float32)
    # The library unpacks in its first pass, and leaves NVFP4 in bf16.
    with contextlib.suppress(RuntimeError):
        model(IDS)
    torch.nn.Module.float(model)
    flags = [["--quantize-activations"], []]
    runs = [own_run(gate, "--precision", "fp32", *it, ranks=None).exits(0) for it in flags]
    wanted = model(torch.tensor([runs[0].case["prompt_token_ids"]])).logits[0, -1:]
    asked, unasked = (made.distance(made.saved(it, "prompt")[:1], wanted) for it in runs)
    assert asked <= 1e-4 and unasked > 1e-3


def test_a_quantised_run_names_a_fault_which_replays_from_its_pack(gate):
    load(gate, SCHEMES["FP8 by token"])
    flags = ["--quantize-activations", "--kv-cache-dtype", "fp8"]
    clean = own_run(gate, *flags, "--reference", "plain").exits(0)
    assert "the KV cache was in FP8" in clean.stdout
    gate("diff", clean.folder, clean.folder).refuses("quantised its activations")
    own_run(gate, flags[0], "--exact", ranks=None).refuses("--exact")
    done = own_run(gate, *flags, "--inject", "scale:rank=1,layer=1,op=attention,by=1.02")
    done.blames("parity", [1], layer=1, op="attention")
    gate("pack", done.folder, "--to", "pack").exits(0)
    (gate.home / "model").rename(gate.home / "gone")
    assert "the fault reproduces" in gate("replay", "pack", "--rank", 1).exits(1).stdout
