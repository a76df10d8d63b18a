"""Tapped transformers with sliding windows, sinks, norms after the blocks and latent attention."""

import made_families as families
import pytest
import torch
import transformers
import transformers_traffic
from test_audit_cache import IDS, cached, load
from test_audit_transformers import assert_a_case_for_each_request, audited
from test_pack_recording import assert_replays
from tpgate_tap import Tap
from traffic import varied

MAKERS = [*families.USUAL, families.gemma3_capped, families.deepseek_v3_unusual]
KINDS = pytest.mark.parametrize("judge", [audited, cached], ids=["eager", "cache"])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("families")
    for maker in MAKERS:
        maker(home / maker.__name__)
    return home


@pytest.mark.parametrize("cache_only", [False, True])
@pytest.mark.parametrize("name", [it.__name__ for it in MAKERS])
def test_clean_traffic_passes(gate, home, name, cache_only):
    model, folder = load(home / name), gate.fresh()
    requests = varied(transformers.AutoTokenizer.from_pretrained(home / name), 8, longest_answer=16)
    with Tap(model, folder, cache_only=cache_only), torch.no_grad():
        sent = transformers_traffic.generate(model, requests[:4]) + transformers_traffic.generate(
            model, requests[4:]
        )
    assert_a_case_for_each_request(gate.judged("audit", folder, "--show-text"), sent)


@KINDS
@pytest.mark.parametrize(
    ("name", "tensor", "op"),
    [
        ("gemma3", "self_attn.v_proj", "attention"),
        ("gpt_oss", "self_attn.o_proj", "attention"),
        ("gpt_oss", "mlp.experts", "moe"),
        ("deepseek_v3", "self_attn.kv_b_proj", "attention"),
        ("deepseek_v3", "mlp.shared_experts", "moe"),
    ],
)
def test_wrong_weights_are_named_and_replay_from_a_pack(gate, home, judge, name, tensor, op):
    model = load(home / name)
    for weight in model.model.layers[1].get_submodule(tensor).parameters():
        weight.data *= 1.1
    done = judge(gate, model, lambda: model(IDS))
    done.blames("parity", [0], layer=1, op=op)
    assert_replays(gate, done)


@KINDS
def test_a_wrong_norm_after_a_block_fails(gate, home, judge):
    model = load(home / "gemma3")
    model.model.layers[1].post_feedforward_layernorm.register_forward_hook(
        lambda _, args, out: out * 1.05
    )
    done = judge(gate, model, lambda: model(IDS))
    if judge is cached:
        done.blames("parity", [0], layer=1, op="mlp")
    else:
        done.blames("parity", [0], layer=2, op="attention")
        assert "added to the residual" in done.cause["message"]


def wider(model):
    model.config.sliding_window += 1


def unlimited(model):
    model.config.sliding_window = 1000


def without_sinks(model):
    model.model.layers[0].self_attn.sinks.data.fill_(-1e4)


def with_one_rope(model):
    ropes = model.model.rotary_emb
    ropes.sliding_attention_inv_freq.copy_(ropes.full_attention_inv_freq * 8)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("mistral", wider, f"a sliding window of {families.WINDOW + 1} tokens"),
        ("gemma3", unlimited, "attention has no sliding window"),
        ("gemma3", with_one_rope, "1000000"),
        ("gpt_oss", without_sinks, "attention leaves out its sinks"),
    ],
)
def test_a_cause_is_named(gate, home, name, spoil, cause):
    def work():
        spoil(model)
        model(IDS, use_cache=False)

    model = load(home / name)
    done = audited(gate, model, work)
    done.blames("parity", [0], layer=0, op="attention")
    assert cause in done.cause["message"].replace(",", "")
