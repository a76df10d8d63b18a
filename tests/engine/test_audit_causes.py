"""`tpgate audit` on real transformers: faults that start and stop, named causes, and correct
engines whose rounding is unusual."""

import re
from unittest.mock import patch

import handwritten
import made_moe
import pytest
import torch
import transformers
from gate import ROOT
from test_audit_faults import scaled
from test_audit_transformers import audited
from tpgate_tap import Tap

TINY = ROOT / "manifests/synthetic/tiny-qwen3"
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def load(source=TINY, dtype=torch.bfloat16, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def prompt(length):
    return torch.randint(250, (1, length), generator=torch.Generator().manual_seed(0))


def judged(gate, model, ids, **call):
    return audited(gate, model, lambda: model(ids, **call))


def scale_input(module, by, tokens=slice(None), columns=slice(None)):
    def hook(_, args):
        changed = args[0].float().clone()
        changed[:, tokens, columns] *= by
        return (changed.to(args[0].dtype),)

    return module.register_forward_pre_hook(hook)


def saved(gate, model, **options):
    model.save_pretrained(folder := gate.fresh())
    return load(folder, **options)


@pytest.mark.parametrize(
    ("length", "start", "end"),
    [(1024, 960, 1024), (600, 300, 600), (8000, 0, 64), (8000, 5021, 5085), (8000, 7936, 8000)],
)
def test_one_percent_on_an_mlp_is_named_where_it_starts(gate, length, start, end):
    scale_input((model := load()).model.layers[1].mlp.down_proj, 1.01, slice(start, end))
    done = judged(gate, model, prompt(length)).blames("parity", [0], layer=1, op="mlp")
    assert abs(done.cause["token_index"] - start) <= 3


def test_one_percent_on_one_ranks_mlp_is_named_on_64_tokens(audit):
    def spoil(rank, name, tensor):
        if (rank, name) == (1, "layers.1.mlp"):
            tensor[700:764] *= 1.01
        return tensor

    ids = prompt(1000)[0].tolist()
    done = audit(lambda *to: handwritten.answer(*to, prompt=ids, count=1), spoil=spoil)
    assert abs(done.blames("parity", [1], layer=1, op="mlp").cause["token_index"] - 700) <= 3


@pytest.mark.parametrize("module", ["self_attn", "mlp"])
@pytest.mark.parametrize("sign", [1, -1])
def test_what_a_clean_line_says_would_have_been_caught_is_caught(audit, module, sign):
    clean = audit().exits(0)
    percent = float(re.search(r"would have caught ([\d.]+)% on any rank's", clean.stdout)[1])
    assert percent / 100 - 0.001 < clean.case["smallest_fault"] <= percent / 100 < 0.01
    by = 1 + sign * percent / 100
    audit(spoil=scaled(f"layers.0.{module}", [2], by)).blames("parity", [2], layer=0)


def one_head(model, layer=1):
    attention = model.model.layers[layer].self_attn
    head = slice(2 * attention.head_dim, 3 * attention.head_dim)
    scale_input(attention.o_proj, 1.02, columns=head)


def softmax_scale(model, layer=1):
    model.model.layers[layer].self_attn.scaling *= 1.01


def rounded_frequencies(model):
    model.to(torch.bfloat16)


def rope_base(model):
    rope = model.model.rotary_emb
    rope.inv_freq.copy_(1e4 ** -(torch.arange(len(rope.inv_freq)) / len(rope.inv_freq)))


def epsilon(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 1e-2


def fp8_weights(model):
    for weight in model.model.layers[1].mlp.parameters():
        scale = weight.float().abs().amax(1, keepdim=True) / 448
        weight.copy_((weight.float() / scale).to(FP8).float() * scale)


@pytest.mark.parametrize(
    ("spoil", "layer", "op", "words"),
    [
        (one_head, 1, "attention", "the output of head 2 is 1.0"),
        (softmax_scale, 1, "attention", "the softmax scale is 1.0"),
        (rounded_frequencies, 0, "attention", "rope's frequencies were rounded to bf16"),
        (rope_base, 0, "attention", "rope has a base of 10000\n"),
        (epsilon, 0, "attention", "the norm has an epsilon of 1e-2"),
        (fp8_weights, 1, "mlp", "the weights were rounded to FP8"),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_a_cause_is_named(gate, spoil, layer, op, words):
    spoil(model := load())
    done = judged(gate, model, prompt(400)).blames("parity", [0], layer=layer, op=op)
    assert words in done.cause["message"] + "\n"
    if spoil is one_head:
        assert float(done.cause["message"].split(words)[1][:2]) == pytest.approx(20, abs=2)


@pytest.mark.parametrize("window", [100, 256])
def test_a_window_is_named_with_its_size(gate, window):
    mask = torch.ones(1, 1, 400, 400, dtype=torch.bool).tril().triu(1 - window)
    model, attend = load(), torch.nn.functional.scaled_dot_product_attention

    def in_the_window(*tensors, **options):
        return attend(*tensors, **options | {"attn_mask": mask, "is_causal": False})

    with patch("torch.nn.functional.scaled_dot_product_attention", in_the_window):
        done = judged(gate, model, prompt(400))
    done.blames("parity", [0], layer=0, op="attention")
    assert window <= done.cause["token_index"] < window + 8
    assert f"a sliding window of {window} tokens" in done.cause["message"]


def test_a_cache_in_fp8_is_named(gate):
    model, update = load(), transformers.DynamicCache.update

    def in_fp8(cache, keys, values, *rest, **named):
        return update(cache, *(it.to(FP8).to(it.dtype) for it in (keys, values)), *rest, **named)

    with patch.object(transformers.DynamicCache, "update", in_fp8):
        done = judged(gate, model, prompt(100), use_cache=True)
    done.blames("parity", [0], layer=0, op="attention")
    assert "the KV cache was rounded to FP8 (e4m3)" in done.cause["message"]


def test_a_fault_that_fits_no_cause_fails_and_names_none(gate):
    weight = (model := load()).model.layers[1].self_attn.k_proj.weight
    weight.copy_(weight.roll(1, 0))
    done = judged(gate, model, prompt(400)).blames("parity", [0], layer=1, op="attention")
    assert "cause that fits" not in done.cause["message"]


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (32, 8)])
def test_two_percent_on_one_expert_is_named(gate, experts, top_k):
    made_moe.qwen3_moe(gate.home / "model", num_experts=experts, num_experts_per_tok=top_k)
    (model := load(gate.home / "model")).model.layers[1].mlp.experts.down_proj[3] *= 1.02
    done = judged(gate, model, prompt(400)).blames("parity", [0], layer=1, op="moe", expert=3)
    assert "the output of expert 3 is 1.0" in done.cause["message"]


@pytest.mark.parametrize("channel", range(4))
def test_a_channel_2000_times_the_others_is_no_fault(gate, llama, channel):
    table = (model := load([TINY, llama][channel % 2])).model.embed_tokens.weight
    table[:, channel] = (2000 + 311 * channel) * table.float().std()
    judged(gate, saved(gate, model), prompt(400)).exits(0)


def test_large_scores_that_eager_attention_rounds_are_no_fault(gate):
    for layer in (model := load()).model.layers:
        layer.self_attn.q_norm.weight *= 6
        layer.self_attn.k_norm.weight *= 6
    judged(gate, saved(gate, model, attn_implementation="eager"), prompt(400)).exits(0)


@pytest.mark.parametrize(("experts", "top_k"), [(8, 3), (64, 4)])
def test_a_router_of_zeros_is_no_fault_but_its_experts_are_still_judged(gate, experts, top_k):
    made_moe.qwen3_moe(gate.home / "model", num_experts=experts, num_experts_per_tok=top_k)
    (model := load(gate.home / "model")).model.layers[1].mlp.gate.weight.zero_()
    judged(gate, model := saved(gate, model), prompt(400)).exits(0)
    model.model.layers[1].mlp.experts.down_proj *= 1.1
    judged(gate, model, prompt(400)).blames("parity", [0], layer=1, op="moe")


def the_manual(smollm2, length):
    text = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    return transformers.AutoTokenizer.from_pretrained(smollm2)(text, return_tensors="pt").input_ids[
        :, :length
    ]


@pytest.mark.long
@pytest.mark.parametrize("cache_only", [False, True])
def test_8000_tokens_of_the_manual_pass_on_smollm2(gate, smollm2, cache_only):
    with Tap(model := load(smollm2), folder := gate.fresh(), cache_only=cache_only):
        model(the_manual(smollm2, 8000), logits_to_keep=1)
    gate.judged("audit", folder, timeout=3000).exits(0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: one_head(model, 14), "head 2"),
        (lambda model: softmax_scale(model, 14), "softmax scale"),
        (rounded_frequencies, "rope's frequencies"),
    ],
)
def test_a_small_cause_is_named_on_smollm2(gate, smollm2, spoil, words):
    spoil(model := load(smollm2))
    done = judged(gate, model, the_manual(smollm2, 400), logits_to_keep=1).exits(1)
    assert words in done.cause["message"]
