"""`tpgate audit` checks every token that transformers' `generate` chooses, under any settings."""

from unittest.mock import patch

import pytest
import torch
import transformers
from handwritten import PROMPT
from test_audit_transformers import IDS, audited
from tpgate_tap import Tap

BATCH = torch.cat([IDS, IDS.flip(1), IDS % 5])
# The second row is padded on the left.
MASK = (torch.arange(40) >= torch.tensor([[0], [9], [0]])).long()
LOWER_HALF = list(range(130))
GREEDY = {
    "repetition_penalty": 3.0,
    "no_repeat_ngram_size": 1,
    "sequence_bias": [[[7], 6.0], [[7, 9], 20.0], [[42, 11], 20.0]],
    "bad_words_ids": [[token] for token in LOWER_HALF] + [[200, 201]],
    "suppress_tokens": LOWER_HALF,
    "begin_suppress_tokens": list(range(250)),
    "min_new_tokens": 6,
    "min_length": 46,
}
SAMPLED = [
    {"temperature": 0.3, "top_k": 0},
    {"temperature": 1.7, "top_k": 7},
    {"top_k": 0, "top_p": 0.3},
    {"top_k": 0, "min_p": 0.2},
    {"temperature": 0.6, "top_k": 40, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.4},
    {"top_k": 3, "sequence_bias": [[[7], 2.0]], "num_return_sequences": 2},
]


def generating(model, tokens=12, **settings):
    def work():
        torch.manual_seed(0)
        model.generate(BATCH, attention_mask=MASK, max_new_tokens=tokens, **settings)

    return work


def assert_all_outputs_pass(done):
    assert all("output" in case["checks_run"] for case in done.exits(0).verdict["cases"])
    assert "not checked: output" not in done.stdout


def without_processors():
    """An engine that takes its settings, and then chooses from the raw logits."""
    return patch.object(transformers.LogitsProcessorList, "__call__", lambda _, ids, scores: scores)


@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_choice_must_follow_each_setting(gate, model, name):
    stops = {"eos_token_id": LOWER_HALF, "pad_token_id": 0} if name.startswith("min_") else {}
    work = generating(model, 24, **{name: GREEDY[name]}, **stops)
    assert_all_outputs_pass(audited(gate, model, work))
    with without_processors():
        audited(gate, model, work).blames("output", [], op="logits")


@pytest.mark.parametrize("settings", SAMPLED, ids=str)
def test_a_sampled_token_must_follow_each_setting(gate, model, settings):
    work = generating(model, 60, do_sample=True, **settings)
    assert_all_outputs_pass(audited(gate, model, work))
    with without_processors():
        audited(gate, model, work).blames("output", [], op="logits")


def test_the_checkpoints_own_settings_count(gate, model):
    model.generation_config.repetition_penalty = 1.05
    assert_all_outputs_pass(audited(gate, model, generating(model)))
    with patch("torch.argmax", torch.argmin):
        audited(gate, model, generating(model)).blames("output", [], token_index=0)


@pytest.mark.parametrize(
    ("settings", "draw", "words"),
    [
        ({"top_k": 5}, lambda odds: odds.argmin(-1), "`top_k` rules out"),
        ({"temperature": 0.3}, lambda odds: torch.randint(263, (3,)), "draws unlikely tokens"),
        ({}, lambda odds: odds.argmax(-1), "draws likely tokens"),
    ],
)
def test_a_broken_draw_is_described(gate, model, settings, draw, words):
    work = generating(model, 40, do_sample=True, **{"top_k": 0} | settings)
    with patch("torch.multinomial", lambda odds, num_samples: draw(odds)[:, None]):
        assert words in audited(gate, model, work).blames("output", []).cause["message"]


def test_a_wrong_temperature_shows_over_requests_that_are_each_too_short(gate, model):
    def work():
        torch.manual_seed(0)
        model.generate(
            IDS[:, :4].expand(400, -1), do_sample=True, top_k=0, temperature=0.5, max_new_tokens=1
        )

    assert_all_outputs_pass(audited(gate, model, work))
    with without_processors():
        assert "sampled before it" in audited(gate, model, work).blames("output", []).stdout


def test_one_seed_for_every_request_is_no_fault(gate, model):
    def work():
        for _ in range(60):
            torch.manual_seed(3)
            model.generate(IDS[:, :4], do_sample=True, top_k=0, max_new_tokens=1)

    assert_all_outputs_pass(audited(gate, model, work))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"logits_processor": [lambda ids, scores: -scores]}, "the caller's own code"),
        ({"encoder_repetition_penalty": 3.0}, "EncoderRepetitionPenalty"),
        ({"do_sample": True, "typical_p": 0.2}, "a filter that the audit does not know"),
    ],
)
def test_choices_that_the_audit_cannot_compute_are_not_checked(gate, model, settings, words):
    assert words in audited(gate, model, generating(model, **settings)).exits(0).stdout


def test_a_hand_written_engine_gives_its_settings_to_begin(audit, model, tmp_path):
    def work(engine, tap, pick):
        tap.begin("a", PROMPT, sampling={"temperature": 0.8, "top_k": 1})
        engine.step(("a", 40, [pick(engine.step(("a", 0, PROMPT))[0][-1])]))

    assert_all_outputs_pass(audit(lambda *args: work(*args, int)))
    audit(lambda *args: work(*args, lambda token: token ^ 1)).blames("output", [], token_index=0)
    with Tap(model, tmp_path / "typo") as tap, pytest.raises(ValueError, match=r"'topk'.*top_k"):
        tap.begin("a", PROMPT, sampling={"topk": 1})


def test_diff_compares_only_the_prompt_of_a_sampled_request(gate, model):
    for seed in (1, 2, 3):
        model.model.layers[1].mlp.down_proj.weight.data *= 2 if seed == 3 else 1
        with Tap(model, gate.home / str(seed)):
            torch.manual_seed(seed)
            model.generate(IDS, do_sample=True, max_new_tokens=8)
    done = gate.judged("diff", 1, 2).exits(0)
    assert {"prompt", "parity"} <= set(done.case["checks_run"])
    assert "output" not in done.case["checks_run"] and "sampled" in done.stdout
    gate.judged("diff", 1, 3).blames("parity", [], layer=1, op="mlp")


def test_diff_finds_a_wrong_choice_under_a_penalty(gate, model):
    for name, choose in [("right", torch.argmax), ("again", torch.argmax), ("wrong", torch.argmin)]:
        with Tap(model, gate.home / name), patch("torch.argmax", choose):
            model.generate(IDS, max_new_tokens=8, repetition_penalty=1.05)
    assert "output" in gate.judged("diff", "right", "again").exits(0).case["checks_run"]
    gate.judged("diff", "right", "wrong").blames("output", [], token_index=40)
