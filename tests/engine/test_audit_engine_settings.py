"""The audit judges an engine by its own config and arithmetic, and says when it cannot judge."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from unittest.mock import patch

import handwritten
import made
import made_moe
import pytest
import torch
import transformers
from gate import TPGATE
from test_audit_transformers import IDS, audited
from test_tap import Homemade
from tpgate_tap import Tap, arithmetic, unauditable
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def load(folder, dtype="bfloat16", **overrides):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **overrides)


def test_one_block_in_a_coarser_type_is_a_finding_and_widens_no_bound(gate, llama):
    model = load(llama, "float32")
    mlp = model.model.layers[1].mlp.bfloat16()
    forward, mlp.forward = mlp.forward, lambda x: forward(x.bfloat16())
    done = audited(gate, model, lambda: model(IDS)).blames("parity", [0], layer=1, op="mlp")
    assert "is in bf16" in done.cause["message"]
    gate("audit", done.recording, "--precision", "bf16").exits(0)
    model.model.layers[0].mlp.down_proj.weight.data *= 1.0005
    audited(gate, model, lambda: model(IDS)).blames("parity", [0], layer=0, op="mlp")


def test_an_engine_that_is_coarser_than_the_user_says_fails(gate, model):
    audited(gate, model, lambda: model(IDS), "--precision", "fp32").blames("parity", [0])


@pytest.mark.parametrize(
    ("maker", "overrides"),
    [
        (made.qwen2_28_heads, {"rope_parameters": YARN | {"rope_theta": 1e4}}),
        (made.qwen2_tied_yarn, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3}}),
        (made.qwen3_5_text, {"rms_norm_eps": 0.05}),
        (made_moe.qwen3_moe, {"num_experts_per_tok": 4, "norm_topk_prob": False}),
        (made_moe.granitemoe, {"attention_multiplier": 0.1, "logits_scaling": 2.0}),
    ],
    ids=lambda it: getattr(it, "__name__", None),
)
def test_the_engines_own_config_is_used_with_a_note(gate, maker, overrides):
    maker(folder := gate.home / "model")
    plain, changed = load(folder), load(folder, **overrides)
    assert "own config" not in audited(gate, plain, lambda: plain(IDS)).exits(0).stdout
    done = audited(gate, changed, lambda: changed(IDS)).exits(0)
    assert "own config was used" in done.stdout
    # An engine that does not compute by the config that it has is still wrong.
    with patch("tpgate_tap.checkpoint.describe_config", lambda _: None):
        audited(gate, changed, lambda: changed(IDS)).blames("parity", [0])


@pytest.mark.parametrize("world", [2, 3])
def test_a_corrupt_copy_of_the_checkpoint_is_its_hosts_finding(gate, llama, world):
    corrupt, name = shutil.copytree(llama, gate.home / "copy"), "model.layers.1.mlp.up_proj.weight"
    made.edit_tensors(corrupt, lambda tensors: tensors[name][3, 3].add_(1))

    def tap(engine, folder, **how):
        return Tap(engine, folder, **how, source=corrupt if how["rank"] == 0 else llama)

    with patch("handwritten.Tap", tap):
        handwritten.run(llama, gate.home / "run", handwritten.answer, handwritten.Setup(world))
    done = gate.judged("audit", "run", "--model", llama).blames("weights", [0], layer=1, op="mlp")
    assert name in done.stdout and "download it again" in done.stdout
    gate.judged("audit", "run").blames("weights", [0] if world == 3 else [0, 1])


def like_a_gpu(**settings):
    """The tap describes the arithmetic as it does on a GPU that has these settings."""

    def describe(*args, real=arithmetic.describe, **kwargs):
        described = real(*args, **kwargs)
        described["setup"]["arithmetic"] |= settings
        return described

    return patch.object(arithmetic, "describe", describe)


def in_tf32(tensor):
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@contextmanager
def allowing_tf32(setting=torch.backends.mkldnn.matmul):
    before, setting.fp32_precision = setting.fp32_precision, "tf32"
    try:
        yield
    finally:
        setting.fp32_precision = before


def test_products_in_tf32_pass_only_where_the_engine_was_allowed_them(gate, llama):
    model, linear = load(llama, "float32"), torch.nn.functional.linear

    def work():
        with patch("torch.nn.functional.linear", lambda x, w, b: linear(in_tf32(x), in_tf32(w), b)):
            model.generate(IDS, max_new_tokens=4)

    audited(gate, model, work).blames("parity", [0], layer=0, op="attention")
    with like_a_gpu(tf32=["attention"]):
        audited(gate, model, work).blames("parity", [0], layer=0, op="mlp")
    with allowing_tf32():
        assert "TF32" in audited(gate, model, work).exits(0).stdout
        model.model.layers[1].mlp.down_proj.weight.data *= 1.005
        audited(gate, model, work).blames("parity", [0], layer=1, op="mlp")


@pytest.mark.parametrize("parts", [2, 8])
def test_a_product_that_is_split_and_summed_in_bf16_passes(gate, model, parts):
    def linear(x, weight, bias, real=torch.nn.functional.linear):
        halves = zip(x.chunk(parts, -1), weight.chunk(parts, -1), strict=True)
        return sum(real(*half, None if at else bias) for at, half in enumerate(halves))

    def work():
        with patch("torch.nn.functional.linear", linear):
            model.generate(torch.arange(250)[None], max_new_tokens=4)

    with like_a_gpu(split_sums_in_16_bits=True):
        audited(gate, model, work).exits(0)
        model.model.layers[1].mlp.down_proj.weight.data *= 1.02
        audited(gate, model, work).blames("parity", [0], layer=1, op="mlp")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_recurrent_state_in_bf16_passes_if_the_engine_keeps_it_so(gate, dtype):
    made.qwen3_5_text(gate.home / "model")
    model = load(gate.home / "model", dtype)

    def work():
        cache = model(IDS, use_cache=True).cache
        for token in range(60):
            for layer in cache.layers[:3]:
                layer.recurrent_states[0].copy_(layer.recurrent_states[0].bfloat16())
            model(torch.tensor([[token]]), cache=cache)

    if dtype == "float32":
        audited(gate, model, work).blames("parity", [0], layer=0, op="deltanet")
    with like_a_gpu(state="bf16"):
        audited(gate, model, work).exits(0)
        model.model.layers[1].linear_attn.out_proj.weight.data *= 1.02
        audited(gate, model, work).blames("parity", [0], layer=1, op="deltanet")


def with_adapter(model):
    model.model.layers[0].mlp.down_proj.lora_A = torch.nn.Identity()
    return model


@pytest.mark.parametrize(
    ("change", "words"), [(with_adapter, "LoRA"), (lambda _: Homemade(), "map its names")]
)
def test_a_model_that_cannot_be_audited_is_told_so_and_runs_on(gate, model, caplog, change, words):
    model = change(model)
    with Tap(model, gate.home / "run") as tap:
        assert words in caplog.text
        tap.begin("a", IDS[0])
        model(IDS)
    assert [path.name for path in (gate.home / "run").iterdir()] == ["run.json"]
    assert words in gate.judged("audit", "run").exits(1).cause["message"]


def test_the_tap_knows_which_models_tpgate_reads(gate):
    def is_read(model_type):
        (gate.home / "config.json").write_text(json.dumps({"model_type": model_type}))
        done = gate("synth", "--like", "config.json", "--to", "model")
        return "no family claims" not in done.stderr

    known = {*CONFIG_MAPPING_NAMES, *unauditable.MODEL_TYPES}
    assert set(filter(is_read, known)) == unauditable.MODEL_TYPES


def test_two_audits_never_write_one_folder(gate, model):
    passing = audited(gate, model, lambda: model(torch.arange(250).expand(8, -1))).recording
    model.model.layers[1].mlp.down_proj.weight.data *= 2
    failing = audited(gate, model, lambda: model(IDS)).recording
    for out in (gate.fresh() for _ in range(5)):
        both = [subprocess.Popen([TPGATE, "audit", it, "--out", out]) for it in (passing, failing)]
        codes = [process.wait() for process in both]
        stored = json.loads((out / "verdict.json").read_text())["verdict"]
        assert (codes, stored) in [([0, 2], "pass"), ([2, 1], "fail")]
