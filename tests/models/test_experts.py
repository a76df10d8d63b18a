"""Mixtures of experts and quantised checkpoints, sharded, against transformers."""

import functools
import json
import shutil

import made
import made_moe
import made_quantized as quantized
import pytest
import torch
from test_logits import PROMPT

FAMILIES = {
    made_moe.qwen3_moe: "qwen3_moe",
    made_moe.qwen3_moe_fused: "qwen_moe",
    made_moe.qwen2_moe: "qwen2_moe",
    made_moe.qwen2_moe_one_busy_expert: "qwen2_moe",
    made_moe.qwen3_5_moe: "qwen3_5_moe",
    made_moe.qwen3_next: "qwen3_next",
    made_moe.qwen3_vl_moe: "qwen3_vl_moe",
    made_moe.qwen3_vl_moe_transposed: "qwen3_vl_moe",
    made_moe.granitemoe: "granitemoe",
    made_moe.granitemoe_new_names: "granitemoe",
}
CHUNKS = [1, 7, 64]
EP = "--expert-parallel"
SHARDINGS = [(1,), (1, EP), *((world, *way) for world in [2, 3, 4] for way in [(), (EP,)])]


def dense(folder):
    made.create(folder, made.dense("qwen2", 6, 2))


def separate(folder):
    made_moe.qwen2_moe(folder, moe_intermediate_size=40, shared_expert_intermediate_size=72)


FORMATS = {
    "awq-4": (dense, quantized.awq),
    "awq-8-experts": (separate, functools.partial(quantized.awq, bits=8)),
    "gptq-4-desc-act": (separate, functools.partial(quantized.gptq, desc_act=True)),
    "gptq-8-v2": (dense, functools.partial(quantized.gptq, bits=8, version="gptq_v2")),
    "gptq-old": (
        dense,
        functools.partial(quantized.gptq, size=-1, own_file="quantize_config.json"),
    ),
    "fp8-tensor": (separate, functools.partial(quantized.compressed_tensors, strategy="tensor")),
    "fp8-channel": (dense, functools.partial(quantized.compressed_tensors, strategy="channel")),
    "fp8-modelopt": (dense, quantized.modelopt),
    "fp8-blocks": (separate, quantized.blocks),
    "fp8-blocks-fused": (made_moe.qwen3_moe_fused, quantized.blocks),
    "fp8-blocks-interleaved": (made_moe.qwen3_next, quantized.blocks),
    "fp8-blocks-transposed": (made_moe.qwen3_vl_moe_transposed, quantized.square_blocks),
}


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """A folder with a model for each maker, and its manifests for each chunk size."""
    home = tmp_path_factory.mktemp("families")
    for maker, family in FAMILIES.items():
        maker(model := home / "models" / maker.__name__)
        for chunk in CHUNKS:
            fields = dict(family=family, precision="fp32", prefill_chunk=chunk, golden=chunk == 7)
            case = dict(prompt=PROMPT, max_new_tokens=5)
            (home / "manifests").mkdir(exist_ok=True)
            made.manifest(home / "manifests", f"{maker.__name__}-{chunk}", model, case, **fields)
    return home


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    home = tmp_path_factory.mktemp("formats")
    (home / "manifests").mkdir()
    for name, (maker, quantize) in FORMATS.items():
        maker(model := home / "models" / name)
        quantize(model)
        fields = dict(precision="fp32", quantization=name.split("-")[0])
        made.manifest(
            home / "manifests", name, model, dict(prompt=PROMPT, max_new_tokens=3), **fields
        )
    return home


@functools.cache
def theirs(model, prompt, tokens):
    return made.theirs(model, dict(prompt_token_ids=list(prompt), token_ids=list(tokens)))


def error_of(done, name, model):
    case = made.case_of(done, name)
    wanted = theirs(model, tuple(case["prompt_token_ids"]), tuple(case["token_ids"]))
    assert case["token_ids"] == wanted.argmax(-1).tolist(), name
    return made.distance(made.saved(done, name), wanted)


@pytest.mark.parametrize("sharding", SHARDINGS, ids=str)
def test_fp32_logits_are_within_1e_4_of_transformers(gate, families, sharding):
    world, *flags = sharding
    done = gate.judged("run", families / "manifests", "--save-logits", *flags, ranks=world).exits(0)
    for name in (maker.__name__ for maker in FAMILIES):
        errors = [error_of(done, f"{name}-{chunk}", families / "models" / name) for chunk in CHUNKS]
        print(name, max(errors))
        assert max(errors) <= 1e-4, name
        assert "output" in made.case_of(done, f"{name}-7")["checks_run"]
    assert not any("ignored" in note for note in done.verdict["notes"] if "head_dim" not in note)
    busy = [it for it in done.verdict["unreached_experts"] if "one_busy" in it["model"]]
    assert [it["experts"] for it in busy] == [[0, 1, 2, 3, 5]] * 2 * len(CHUNKS)
    assert "no token reached 10 of its experts" in done.stdout


def test_exact_logits_are_the_same_for_both_shardings_and_any_world(gate, families):
    def digests(world, *flags):
        flags = ["--exact", "--precision", "bf16", *flags]
        # At a near tie, a case with a golden would go on with another token than the rest.
        manifests = [it for it in families.glob("manifests/*.json") if not it.stem.endswith("-7")]
        cases = gate.judged("run", *manifests, *flags, ranks=world).exits(0).verdict["cases"]
        return {(case["name"].rsplit("-", 1)[0], case["logits_digest"]) for case in cases}

    alone = digests(1)
    assert len(alone) == len(FAMILIES) and digests(3) == alone and digests(4, EP) == alone


@pytest.mark.parametrize("sharding", [(1,), (3,), (4, EP)], ids=str)
def test_each_quantised_format_matches_its_dequantised_self(gate, formats, sharding):
    world, *flags = sharding
    done = gate.judged("run", formats / "manifests", "--save-logits", *flags, ranks=world).exits(0)
    for name in FORMATS:
        error = error_of(done, name, formats / "models" / name / "plain")
        print(name, error)
        assert error <= 1e-4 and "output" in made.case_of(done, name)["checks_run"], name
    notes = [note for note in done.verdict["notes"] if "activations were not quantised" in note]
    assert len(notes) == len(FORMATS)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("awq-4", "split_block"),
        ("fp8-blocks-fused", "split_block"),
        ("gptq-4-desc-act", "ignore_g_idx"),
        ("fp8-tensor", "fused_scale"),
        ("fp8-modelopt", "fused_scale"),
    ],
)
def test_a_quantised_weight_that_is_cut_wrongly_is_named(gate, formats, name, fault):
    flags = ["--case", name, "--inject", f"{fault}:rank=1,layer=1"]
    # Among three ranks, rank 1's rows would begin exactly at the edge of a block.
    ranks = 4 if name == "fp8-blocks-fused" else 3
    done = gate.judged("run", formats / "manifests", *flags, ranks=ranks)
    done.blames("weights", [1], layer=1, op="mlp" if FORMATS[name][0] is dense else "moe")
    assert "reproduces" in gate.shell(done.verdict["reproduce"]).exits(1).stdout


def drop(name):
    return lambda tensors: tensors.pop(name)


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name]).contiguous()})


UP, DOWN = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.experts.3.down_proj"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("fp8-blocks", drop(f"{DOWN}.weight"), [f"`{DOWN}.weight` is missing"]),
        ("awq-8-experts", drop(f"{DOWN}.qzeros"), [f"`{DOWN}.qzeros` is missing"]),
        ("gptq-4-desc-act", drop(f"{DOWN}.g_idx"), [f"`{DOWN}.g_idx` is missing"]),
        ("gptq-4-desc-act", change(f"{DOWN}.g_idx", lambda it: it - 1), ["g_idx` names a group"]),
        ("gptq-8-v2", change(f"{UP}.g_idx", lambda it: it.flip(0)), ["`desc_act` is false"]),
        ("gptq-old", change(f"{UP}.bias", lambda it: it + 1), [f"`{UP}.bias` has no place"]),
        ("awq-4", change(f"{UP}.scales", lambda it: it[1:]), [f"`{UP}.scales` has shape [2, 200]"]),
        ("awq-4", change(f"{UP}.qweight", torch.Tensor.long), [f"`{UP}.qweight` is I64"]),
        ("fp8-channel", change(f"{UP}.weight_scale", lambda it: it.T), ["shape [1, 200]"]),
        ("fp8-tensor", drop(f"{DOWN}.weight_scale"), [f"`{DOWN}.weight_scale` is missing"]),
        ("fp8-blocks-fused", change(FUSED, lambda it: it[1:]), [f"`{FUSED}` has shape [5,"]),
        ("fp8-blocks-fused", change(f"{FUSED}_scale_inv", lambda it: it[0]), ["_scale_inv` has"]),
    ],
)
def test_a_missing_expert_or_a_wrong_scale_is_refused_by_name(gate, formats, name, damage, words):
    model = shutil.copytree(formats / "models" / name, gate.home / "model")
    made.edit_tensors(model, damage)
    gate.judged("--model", model, "--prompt", PROMPT).refuses("model.safetensors", *words)


def test_more_ranks_than_experts_are_refused_only_under_expert_parallelism(gate):
    made_moe.qwen3_moe(model := gate.home / "model", num_experts=2)
    case = ["--model", model, "--prompt", "Hi", "--max-new-tokens", 1]
    gate.judged(*case, EP, ranks=3).refuses("3 ranks", "2 experts", EP)
    gate.judged(*case, ranks=3).exits(0)


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "qwen2_moe", "qwen3_5_moe", "qwen3_next", "qwen3_vl_moe", "granitemoe"]
)
def test_synth_makes_what_transformers_loads_and_plan_counts(gate, families, name):
    gate("synth", "--like", families / "models" / name, "--to", "model").exits(0)
    case = ["--model", "model", "--prompt", "Hi there", "--max-new-tokens", 2, "--save-logits"]
    done = gate.judged(*case, "--precision", "fp32").exits(0)
    assert error_of(done, "prompt", gate.home / "model") <= 1e-4
    plan = json.loads(gate("plan", "--model", "model", "--world", 4, EP, "--json").exits(0).stdout)
    stored = made.load_file(gate.home / "model/model.safetensors").values()
    assert plan["weight_bytes"] == sum(tensor.nbytes for tensor in stored)
    assert [rank["moe"]["experts"]["end"] for rank in plan["ranks"]] == [2, 4, 5, 6]
