"""Whatever transformers runs of these seeded checkpoints, tpgate runs with its ids and logits.

DIFFERENTIAL_SEEDS sets how many checkpoints there are. Each has seven cases.
"""

import os
import random

import made
import pytest
import transformers
import varied


def their_ids(tokenizer, case):
    if "messages" not in case and "system_prompt" not in case:
        return tokenizer(case["prompt"])["input_ids"]
    messages = case.get("messages") or [
        {"role": "system", "content": case["system_prompt"]},
        {"role": "user", "content": case["prompt"]},
    ]
    options = {key: case[key] for key in ["tools", "enable_thinking"] if key in case}
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
    return rendered["input_ids"]


# The seeds after the range give a special token different options in different places.
SEEDS = sorted({*range(int(os.environ.get("DIFFERENTIAL_SEEDS", 60))), 107, 231, 234, 254, 402})


@pytest.mark.parametrize(
    "seed", [pytest.param(it, marks=[pytest.mark.long] * (20 <= it < 60)) for it in SEEDS]
)
def test_a_varied_checkpoint_gives_transformers_ids_text_and_logits(gate, seed):
    dice, model = random.Random(seed), gate.home / "model"
    varied.save_checkpoint(dice, model)
    cases = varied.cases(dice)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    path = made.manifest(gate.home, "varied", model, *cases, golden=False)
    done = gate.judged("run", path, "--save-logits").exits(0)
    for case, ours in zip(cases, done.verdict["cases"], strict=True):
        assert ours["prompt_token_ids"] == their_ids(tokenizer, case), case
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        assert ours["text"] == tokenizer.decode(ours["token_ids"], **options)
    assert made.distance(made.saved(done, ours["name"]), made.theirs(model, ours)) < 1e-4
