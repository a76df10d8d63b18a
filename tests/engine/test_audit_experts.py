"""`tpgate audit` on mixtures of experts: in a hand-written engine, and in real transformers."""

import json

import handwritten
import made
import made_moe
import made_quantized
import pytest
import torch
import transformers
from test_audit_faults import ALL, WAYS, scaled, spoiling
from test_audit_transformers import IDS, assert_a_case_for_each_request, audited, send_traffic

BLOCK = "layers.1.mlp"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The model of the `audit` fixture."""
    made_moe.qwen2_moe(
        folder := tmp_path_factory.mktemp("moe"), num_experts=7, num_experts_per_tok=3
    )
    return folder


def long_answer(engine, tap):
    handwritten.answer(engine, tap, prompt=[(5 * at * at + at) % 263 for at in range(300)], count=3)


@pytest.mark.parametrize("experts", ["rows", "linear", "round robin", "reversed"])
@pytest.mark.parametrize(
    "shared",
    ["rows", "after", lambda rank, _: rank == 0, lambda *_: 1 / 3],
    ids=["rows", "after", "first", "each"],
)
def test_a_clean_engine_passes_however_it_divides_the_experts(audit, experts, shared):
    done = audit(long_answer, experts=experts, shared=shared).exits(0)
    assert [site["op"] for site in done.case["error_over_bound"]].count("moe") == 2
    assert done.verdict["unreached_experts"] == []


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_clean_engine_passes_wherever_it_sums(audit, way, dtype):
    audit(**way, dtype=dtype, world=4, experts="linear").exits(0)


@pytest.mark.parametrize("way", ["in the block", "deferred"])
@pytest.mark.parametrize("experts", ["rows", "linear", "round robin"])
@pytest.mark.parametrize("layer", [0, 1])
def test_experts_that_are_shifted_by_one_are_named(audit, way, experts, layer):
    shifted = spoiling(f"layers.{layer}.mlp.index", [1], lambda index: index + 1)
    audit(**WAYS[way], experts=experts, spoil=shifted).blames("parity", [1], layer=layer, op="moe")


@pytest.mark.parametrize("experts", ["rows", "linear"])
def test_a_shared_expert_that_every_rank_adds_is_named(audit, experts):
    done = audit(experts=experts, shared=lambda rank, name: rank == 0 or name == BLOCK)
    done.blames("collective", ALL, layer=1, op="moe")
    assert "the shared expert 3 times" in done.cause["message"]


def test_a_wrong_expert_is_named_and_a_wrong_partial_names_none(audit):
    done = audit(experts="linear", spoil=scaled(f"{BLOCK}.4", [1], 2))
    done.blames("parity", [1], layer=1, op="moe", expert=4)
    done = audit(spoil=scaled(BLOCK, [2], 1.02))
    done.blames("parity", [2], layer=1, op="moe", expert=None)


@pytest.mark.parametrize("ranks", [[2], ALL], ids=str)
def test_a_choice_that_is_no_tie_is_a_fault(audit, ranks):
    def demote_the_third(logits):
        return logits.scatter(-1, logits.topk(3).indices[:, 2:], logits.amin(-1, keepdim=True))

    audit(spoil=spoiling(f"{BLOCK}.gate", ranks, demote_the_third)).blames("parity", ranks, layer=1)


def test_a_tie_may_go_either_way_but_on_all_ranks_alike(gate, tmp_path):
    made_moe.qwen2_moe(model := tmp_path / "model", num_experts_per_tok=1)
    router = f"model.{BLOCK}.gate.weight"
    made.edit_tensors(model, lambda tensors: tensors[router][3:].copy_(tensors[router][:3]))

    def preferring_the_twins(ranks):
        def nudge(logits):
            return logits.float() + 1e-4 * (torch.arange(6) >= 3)

        def spoil(rank, name, tensor):
            is_router = name == f"{BLOCK}.gate"
            return (
                (nudge(tensor) if rank in ranks else 2 * tensor.float() - nudge(tensor))
                if is_router
                else tensor
            )

        handwritten.run(
            model, folder := gate.fresh(), handwritten.answer, handwritten.Setup(spoil=spoil)
        )
        return gate.judged("audit", folder, "--model", model)

    for ranks, unreached in [([], [3, 4, 5]), (ALL, [0, 1, 2])]:
        assert (
            preferring_the_twins(ranks).exits(0).verdict["unreached_experts"][-1]["experts"]
            == unreached
        )
    assert preferring_the_twins([1]).exits(1).cause["op"] == "moe"


def test_clean_traffic_passes_on_each_family(gate, tmp_path):
    makers = [made_moe.qwen3_moe, made_moe.qwen2_moe, made_moe.qwen3_5_moe, made_moe.granitemoe]
    for maker in makers:
        maker(tmp_path / maker.__name__)
    send_traffic(gate, tmp_path, 1, 20, [tmp_path / maker.__name__ for maker in makers])
    for index in range(len(makers)):
        done = gate.judged("audit", tmp_path / str(index), "--show-text")
        assert_a_case_for_each_request(done, json.loads((tmp_path / f"{index}.json").read_text()))


@pytest.mark.parametrize(
    ("owner", "setting", "layer", "op"),
    [
        ("model", "embedding_multiplier", None, "embed"),
        ("model.layers.1", "residual_multiplier", 1, "moe"),
    ],
)
def test_a_wrong_multiplier_is_named(gate, tmp_path, owner, setting, layer, op):
    made_moe.granitemoe(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="bfloat16")
    vars(model.get_submodule(owner))[setting] *= 1.05
    audited(gate, model, lambda: model(IDS)).blames("parity", [0], layer=layer, op=op)


@pytest.mark.parametrize("scaling", [1.0, 6.6])
def test_granites_logits_must_be_scaled(gate, tmp_path, scaling):
    made_moe.granitemoe(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="bfloat16")

    def work():
        # The tap has the right config by now, and a greedy answer does not show the factor.
        model.config.logits_scaling = scaling
        model.generate(IDS, max_new_tokens=2)

    audited(gate, model, work).blames("parity", [0], layer=None, op="logits")


def test_an_engine_that_dequantises_its_weights_is_audited_against_the_quantised_ones(gate):
    made_moe.qwen3_moe(folder := gate.home / "model", moe_intermediate_size=40)
    made_quantized.gptq(folder, desc_act=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain", dtype="float16")
    with handwritten.Tap(model, recording := gate.fresh(), source=folder):
        model(IDS)
    assert "4-bit GPTQ" in gate.judged("audit", recording).exits(0).stdout
