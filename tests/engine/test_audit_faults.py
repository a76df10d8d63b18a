"""`tpgate audit` names each kind of fault in a hand-written engine, wherever it does its sums."""

import pytest
import torch
from handwritten import PROMPT, answer

WAYS = {
    "in the block": {},
    "deferred": {"deferred": True},
    "unseen": {"visible": False},
    "deferred and unseen": {"deferred": True, "visible": False},
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
ALL = [0, 1, 2]


def spoiling(tensor_name, ranks, change):
    def spoil(rank, name, tensor):
        return change(tensor) if name == tensor_name and rank in ranks else tensor

    return spoil


def scaled(name, ranks, by):
    return spoiling(name, ranks, lambda tensor: tensor * by)


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("world", [1, 2, 4])
def test_a_clean_engine_passes_with_uneven_shards(audit, way, dtype, world):
    case = audit(**way, dtype=dtype, world=world).exits(0).case
    assert case["prompt_token_ids"] == PROMPT and len(case["token_ids"]) == 5
    assert {"roll_call", "prompt", "parity", "output"} <= set(case["checks_run"])
    assert ("collective" in case["checks_run"]) == (world > 1 and way != WAYS["unseen"])
    assert [None in site["ranks"] for site in case["error_over_bound"]] == [False] * 6


@each_way
def test_a_bias_may_be_split_but_must_be_added_once(audit, way):
    audit(**way, bias=lambda rank, world: 1 / world).exits(0)
    for share, times in [(1, 3), (0, 0)]:
        cause = audit(**way, bias=lambda *_, share=share: share).exits(1).cause
        assert (cause["layer"], cause["op"], cause["ranks"]) == (0, "attention", ALL)
        assert f"bias {times} times" in cause["message"]


@each_way
@pytest.mark.parametrize(("module", "op"), [("mlp", "mlp"), ("self_attn", "attention")])
def test_a_scaled_partial_is_named(audit, way, module, op):
    by = 1.04 if way == WAYS["unseen"] else 1.01
    done = audit(**way, spoil=scaled(f"layers.1.{module}", [1], by))
    done.blames("parity", [1], layer=1, op=op)
    assert "in prefill" in done.cause["message"] and done.cause["token_index"] < 2


@pytest.mark.parametrize("ranks", [[2], ALL], ids=str)
@pytest.mark.parametrize(
    ("tensor", "layer", "op", "words"),
    [
        ("embed", None, "embed", "the embedding"),
        ("layers.1.input_layernorm", 1, "attention", "the norm before it"),
        ("layers.0.post_attention_layernorm", 0, "mlp", "the norm before it"),
        ("layers.1.input_layernorm.added", 1, "attention", "residual addition"),
        ("layers.1.self_attn.heads", 1, "attention", "the input of o_proj"),
        ("norm.added", None, "logits", "residual addition"),
        ("norm", None, "logits", "the final norm"),
    ],
)
def test_two_percent_anywhere_is_named_on_one_rank_or_all(audit, ranks, tensor, layer, op, words):
    done = audit(spoil=scaled(tensor, ranks, 1.02)).blames("parity", ranks, layer=layer, op=op)
    assert words in done.cause["message"]


@pytest.mark.parametrize("ranks", [[0], ALL], ids=str)
def test_a_scaled_head_is_named(audit, ranks):
    def work(engine, tap):
        engine.lm_head.weight.mul_(1.02 if engine.rank.rank in ranks else 1)
        answer(engine, tap)

    audit(work).blames("parity", ranks, layer=None, op="logits")


@pytest.mark.parametrize("deferred", [False, True])
def test_a_lost_term_names_its_rank(audit, deferred):
    done = audit(visible=False, deferred=deferred, spoil=scaled("layers.0.mlp.term", [2], 0))
    done.blames("collective" if deferred else "parity", [2], layer=0, op="mlp")
    assert "its term is missing" in done.cause["message"]


@pytest.mark.parametrize("world", [2, 3])
def test_a_rank_that_receives_a_wrong_sum_is_named_without_a_majority(audit, world):
    done = audit(world=world, spoil=scaled("layers.0.mlp.sum", [1], 1.1))
    done.blames("collective", [1], layer=0, op="mlp")


@pytest.mark.parametrize("deferred", [False, True])
def test_a_sum_that_is_skipped_at_one_size_is_named(audit, deferred):
    def work(engine, tap):
        real = engine.rank.sum
        skips = ("layers.1.self_attn", 1)
        engine.rank.sum = lambda name, x: x if (name, len(x)) == skips else real(name, x)
        tap.begin("a")
        for feed in [("a", 0, PROMPT), ("a", 40, [5])]:
            engine.step(feed)

    done = audit(work, deferred=deferred)
    done.blames("collective", ALL, layer=1, op="attention", token_index=40)
    assert "in decode" in done.stdout and "its own partial" in done.stdout


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 3.0])
def test_one_wrong_element_is_named_with_its_token(audit, value):
    def change(tensor):
        tensor[17:18, 5] += value
        return tensor

    done = audit(spoil=spoiling("layers.1.mlp", [0], change))
    done.blames("parity", [0], layer=1, op="mlp", token_index=17)


def test_columns_that_a_trace_cannot_tell_apart_are_seen(audit):
    order = torch.arange(72)
    order[[0, 16]] = order[[16, 0]]
    done = audit(spoil=spoiling("layers.0.mlp", [1], lambda tensor: tensor[:, order]))
    done.blames("parity", [1], layer=0, op="mlp")


def with_cache_hit(change=lambda engine: None, claimed=None):
    def work(engine, tap):
        answer(engine, tap)
        answer(engine, tap, "other", PROMPT[::-1])
        engine.copy_cache("a", "b")
        change(engine)
        answer(engine, tap, "b", [*(claimed or PROMPT)[:32], 9, 8, 7], start=32)

    return work


def test_a_cached_prefix_is_traced_to_the_request_that_computed_it(audit):
    cases = audit(with_cache_hit()).exits(0).verdict["cases"]
    assert [case["name"] for case in cases] == ["a", "other", "b"]
    assert cases[2]["prompt_token_ids"] == [*PROMPT[:32], 9, 8, 7]


def test_a_corrupt_or_foreign_prefix_is_named_after_the_hit(audit):
    def corrupt(engine):
        if engine.rank.rank == 1:
            engine.layers[1].self_attn.cache["b"][1, 3] = 4

    done = audit(with_cache_hit(corrupt))
    done.blames("parity", [1], case="b", layer=1, op="attention", token_index=32)
    assert "after a cache hit" in done.cause["message"]
    assert [case["verdict"] for case in done.verdict["cases"]] == ["pass", "pass", "fail"]
    foreign = audit(with_cache_hit(lambda engine: engine.copy_cache("other", "b")))
    foreign.blames("parity", ALL, case="b", layer=0, op="attention")


def test_a_prefix_that_the_tap_never_saw_is_not_run(audit):
    done = audit(with_cache_hit(claimed=[1] * 32)).exits(1)
    assert [case["verdict"] for case in done.verdict["cases"]] == ["pass", "pass", "not_run"]
    assert done.verdict["blamed_ranks"] == []


def speculating(leave_rejected):
    def work(engine, tap):
        tap.begin("a", PROMPT, greedy=True)
        tokens = [*PROMPT, engine.step(("a", 0, PROMPT))[0][-1]]
        for _ in range(3):
            start = len(tokens) - 1
            tokens.append(engine.step(("a", start, [tokens[-1], 1, 2]))[0][0])
            for cache in [layer.self_attn.cache["a"] for layer in engine.layers] * leave_rejected:
                cache[:, start] = cache[:, start + 1]
        engine.step(("a", len(tokens) - 1, tokens[-1:]))

    return work


def test_rejected_drafts_are_followed_and_one_left_in_the_cache_is_named(gate, audit):
    done = audit(speculating(False)).exits(0)
    assert "6 speculative tokens were rejected" in done.stdout and len(done.case["token_ids"]) == 4
    plain = audit(lambda engine, tap: answer(engine, tap, count=4), deferred=True, visible=False)
    gate("diff", plain.exits(0).recording, done.recording).exits(0)
    audit(speculating(True)).blames("parity", ALL, layer=0, op="attention", token_index=41)


def test_a_replayed_chunk_fails_although_every_site_is_right(audit):
    def work(engine, tap):
        tap.begin("a", PROMPT)
        for start in (0, 20):
            engine.step(("a", start, PROMPT[:20]))

    done = audit(work).blames("prompt", [], token_index=20)
    assert len(done.verdict["findings"]) == 1


def test_a_greedy_choice_must_have_the_largest_logit(audit):
    def work(engine, tap, greedy):
        tap.begin("a", PROMPT, greedy)
        engine.step(("a", 40, [engine.step(("a", 0, PROMPT))[0][-1] ^ 1]))

    audit(lambda *args: work(*args, True)).blames("output", [], token_index=0, op="logits")
    assert "output" not in audit(lambda *args: work(*args, False)).exits(0).case["checks_run"]


def test_ranks_that_were_fed_other_tokens_are_outvoted(audit):
    def work(engine, tap):
        engine.step(("a", 0, [*PROMPT[:9], engine.rank.rank // 2]))

    audit(work).blames("prompt", [2], token_index=9)


@pytest.mark.parametrize("named", [False, True])
def test_a_packed_batch_gives_a_case_for_each_request(audit, named):
    def work(engine, tap):
        steps = [[("a", 0, PROMPT[:5]), ("b", 0, PROMPT[10:16])], [("a", 5, [1]), ("b", 6, [2])]]
        steps += [[("b", 7, [3]), ("c", 0, PROMPT[20:]), ("a", 6, [4])]]
        for feeds in steps:
            if named:
                tap.batch([feed[0] for feed in feeds], [len(feed[2]) for feed in feeds])
            engine.step(*feeds)

    cases = audit(work).exits(0).verdict["cases"]
    assert [(case["prompt_token_ids"], case["token_ids"]) for case in cases] == [
        (PROMPT[:5], [1, 4]),
        (PROMPT[10:16], [2, 3]),
        (PROMPT[20:], []),
    ]
    assert (cases[2]["name"] == "c") == named


def test_requests_that_cannot_be_told_apart_are_not_run(audit):
    def work(engine, tap):
        engine.step(("a", 0, PROMPT[:5]), ("b", 0, PROMPT[5:10]))
        engine.step(("b", 5, [1]))

    done = audit(work).exits(1)
    assert done.verdict["cases"][2]["verdict"] == "not_run" and "tap.batch()" in done.stdout


def test_a_long_prompt_passes_and_a_late_token_is_named(audit):
    prompt = [(token * at) % 263 for at in range(1, 13) for token in PROMPT]

    def change(heads):
        heads[450:451] *= 1.1
        return heads

    def work(engine, tap):
        answer(engine, tap, prompt=prompt, count=1)

    audit(work).exits(0)
    done = audit(work, spoil=spoiling("layers.0.self_attn.heads", [2], change))
    done.blames("parity", [2], layer=0, op="attention", token_index=450)


@pytest.mark.parametrize("elements", [100, 3000])
def test_tensors_that_are_larger_than_the_taps_buffer_are_recorded(audit, monkeypatch, elements):
    monkeypatch.setattr("tpgate_tap.step.CPU_BATCH", elements)
    audit(deferred=True).exits(0)
