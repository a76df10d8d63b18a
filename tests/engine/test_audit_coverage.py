"""A pass covers whole requests, from all through the engine's life."""

import copy
import fcntl
import random

import pytest
import torch
from handwritten import PROMPT, answer
from test_audit_transformers import IDS, audited
from tpgate_tap import Tap
from tpgate_tap.budget import Budget
from tpgate_tap.request import Request
from transformers import DynamicCache

LONG = torch.arange(96)[None]


def announced(gate, model, feed):
    with Tap(model, folder := gate.fresh()) as tap:
        tap.begin("a", prompt=LONG[0], greedy=True)
        feed()
    done = gate.judged("audit", folder)
    assert [case["name"] for case in done.verdict["cases"]] == ["a"]
    return done


def test_a_chunk_that_forgets_the_ones_before_fails_its_request(gate, model):
    def feed(cache_for_each):
        for chunk, cache in zip(LONG.split(32, 1), cache_for_each, strict=True):
            model(chunk, cache=cache)

    announced(gate, model, lambda: feed([DynamicCache()] * 3)).exits(0)
    done = announced(gate, model, lambda: feed([DynamicCache() for _ in range(3)]))
    assert "without its cache" in done.blames("prompt", [], token_index=32).stdout


@pytest.mark.parametrize(
    ("pieces", "first_missed"),
    [([], 0), ([(0, 64)], 64), ([(0, 32), (64, 96)], 32)],
    ids=["all", "the end", "the middle"],
)
@pytest.mark.parametrize("with_positions", [False, True])
def test_a_skipped_part_of_a_prompt_fails(gate, model, pieces, first_missed, with_positions):
    def feed():
        cache = DynamicCache()
        for start, end in pieces:
            positions = {"position_ids": LONG[:, start:end]} if with_positions else {}
            model(LONG[:, start:end], cache=cache, **positions)

    announced(gate, model, feed).blames("prompt", [], token_index=first_missed)


def test_an_engine_that_is_stopped_in_its_only_request_does_not_pass(gate, model):
    with pytest.raises(KeyboardInterrupt), Tap(model, gate.home / "run") as tap:
        tap.begin("a", prompt=LONG[0])
        model(LONG[:, :64])
        raise KeyboardInterrupt
    done = gate.judged("audit", "run").exits(1)
    assert done.case["verdict"] == "not_run" and "no whole request" in done.cause["message"]


def many(model, count, spoiled_from=None):
    def work():
        for number in range(count):
            if number == spoiled_from:
                model.model.layers[1].mlp.down_proj.weight.data *= 1.1
            model.generate(IDS[:, :20] + number, max_new_tokens=3)

    return work


def test_a_request_that_outgrows_the_budget_fails_on_what_it_shows_and_never_passes(gate, model):
    done = audited(gate, model, many(model, 1), max_tokens=7).exits(1)
    assert done.case["verdict"] == "not_run" and "no whole request" in done.cause["message"]
    assert done.stdout.splitlines()[-1].endswith("0 of 1 requests were judged")
    audited(gate, model, many(model, 1, 0), max_tokens=7).blames("parity", [0], layer=1)


def test_the_budget_holds_whole_requests_from_the_first_to_the_newest(gate, model):
    done = audited(gate, model, many(model, 40), max_tokens=200).exits(0)
    firsts = [case["prompt_token_ids"][0] - 3 for case in done.verdict["cases"]]
    assert firsts[0] == 0 and firsts[-1] == 39 and any(12 < it < 28 for it in firsts)
    assert {case["new_tokens"] for case in done.verdict["cases"]} == {3}
    assert done.verdict["coverage"] == {"requests": 40, "audited": len(firsts)}
    assert f"; {len(firsts)} of 40 requests were judged" in done.stdout
    whole = audited(gate, model, many(model, 40))
    gate("diff", whole.recording, done.recording).exits(0)


@pytest.mark.parametrize("first_wrong", [20, 39])
def test_a_fault_that_begins_after_the_budget_is_full_is_found(gate, model, first_wrong):
    done = audited(gate, model, many(model, 40, first_wrong), max_tokens=200)
    done.blames("parity", [0], layer=1, op="mlp")


def test_a_request_is_kept_with_the_one_that_computed_its_prefix(gate, model):
    def work():
        many(model, 10)()
        cache = model(IDS[:, :30], use_cache=True).cache
        for number in range(20):
            ids = torch.cat([IDS[:, :30], IDS[:, :10] + number], 1)
            model.generate(ids, max_new_tokens=3, cache=copy.deepcopy(cache))

    cases = audited(gate, model, work, max_tokens=120).exits(0).verdict["cases"]
    assert {case["verdict"] for case in cases} == {"pass"} and cases[-1]["name"] == "prompt-31"


def test_a_request_whose_prefix_was_dropped_is_no_pass_but_can_fail(gate, model):
    def work(by):
        many(model, 1)()
        cache = model(IDS[:, :30], use_cache=True).cache
        many(model, 10)()
        model.model.layers[1].mlp.down_proj.weight.data *= by
        model.generate(IDS, max_new_tokens=3, cache=cache)

    last = audited(gate, model, lambda: work(1), max_tokens=70).exits(0).verdict["cases"][-1]
    assert last["verdict"] == "not_run" and "cached prefix" in last["why"]
    audited(gate, model, lambda: work(1.1), max_tokens=70).blames("parity", [0], layer=1, op="mlp")


def test_nothing_is_dropped_while_an_audit_reads_the_recording(gate, model):
    with Tap(model, gate.home / "run", max_tokens=50), open(gate.home / "run/rank-0.bin") as file:
        many(model, 2)()
        before = (gate.home / "run/rank-0.bin").read_bytes()
        fcntl.flock(file, fcntl.LOCK_SH)
        many(model, 5)()
        assert (gate.home / "run/rank-0.bin").read_bytes().startswith(before[: len(before) // 2])
        fcntl.flock(file, fcntl.LOCK_UN)
        many(model, 1)()
    assert gate.judged("audit", "run").exits(0).verdict["cases"][-1]["name"] == "prompt-8"


def test_the_budget_of_bytes_holds_on_all_ranks_together(audit):
    def work(engine, tap):
        for number in range(30):
            answer(engine, tap, str(number), [number, *PROMPT[:15]], 2)

    done = audit(work, tap={"max_bytes": 900_000}, world=4).exits(0)
    assert 450_000 < sum(path.stat().st_size for path in done.recording.iterdir()) <= 900_000
    assert done.verdict["cases"][-1]["name"] == "29"


def test_a_bad_budget_is_refused_by_name(audit, monkeypatch):
    monkeypatch.setenv("TPGATE_TAP_MAX_BYTES", "lots")
    with pytest.raises(ValueError, match="TPGATE_TAP_MAX_BYTES is 'lots'"):
        audit(world=1)


@pytest.mark.parametrize("at_once", [1, 16, 256])
@pytest.mark.parametrize("seed", range(3))
def test_a_busy_servers_recording_has_whole_requests_from_every_part_of_its_life(at_once, seed):
    """With 256 at once, a single step may have more tokens than the whole budget."""
    draw, budget, count = random.Random(seed), Budget(9000), 3000
    lengths = [(draw.randint(10, 900), draw.randint(1, 30)) for _ in range(count)]
    waiting = [Request("", at, [0] * it[0], None, it[1], True) for at, it in enumerate(lengths)]
    waiting, running = waiting[::-1], {}
    while waiting or running:
        step = dict.fromkeys(running, 1)
        while waiting and len(running) < at_once and sum(step.values()) < 16_384:
            request = waiting.pop()
            running[request], step[request] = request.max_new_tokens, len(request.prompt)
        budget.spend({request: tokens for request, tokens in step.items() if not request.is_cut})
        assert sum(it.tokens for it in budget.held) == budget.used <= budget.capacity
        for request in step:
            running[request] -= 1
            request.has_ended = running[request] == 0
        running = {request: left for request, left in running.items() if left}
    whole = [it for it in budget.held if not it.is_partial]
    assert all(it.tokens == sum(lengths[it.number]) - 1 for it in whole)
    assert {it.number * 4 // count for it in whole} == {0, 1, 2, 3}
    assert whole[-1].number >= count - at_once
    assert sum(it.tokens for it in whole) > budget.capacity / 3
