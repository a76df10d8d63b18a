"""A recorded request's text and token ids stay out of what `audit` and `diff` print and write."""

import re
import stat
from unittest.mock import patch

import pytest
import torch
import transformers
from tpgate_tap import Tap

CARD, QUESTION = "4716-2938-5501", "zebra?"


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


@pytest.fixture
def runs(gate, model, tokenizer):
    """Recordings whose answer is the card's number. All but `right` and `again` fail."""
    prompt, card = (tokenizer.encode(it, add_special_tokens=False) for it in (QUESTION, CARD))
    ids = prompt + card
    biases = [[ids[at - 3 : at + 1], 99.0] for at in range(len(prompt), len(ids))]

    def record(name, work=lambda tap: None, asked=prompt, biases=biases):
        with Tap(model, gate.home / name) as tap:
            work(tap)
            model.generate(torch.tensor([asked]), max_new_tokens=len(card), sequence_bias=biases)

    def misfeed(tap):
        tap.begin("first", prompt)
        model(torch.tensor([prompt[:2] + card[:4]]))

    record("right")
    record("again")
    record("misfed", misfeed)
    record("other prompt", asked=[card[0], *prompt])
    with patch("torch.argmax", lambda scores, dim: torch.tensor([card[1]])):
        record("wrong choice", biases=None)
    with pytest.raises(ValueError), Tap(model, gate.home / "raised"):
        model(torch.tensor([prompt]))
        raise ValueError(f"cannot parse {CARD}")
    return prompt, card


COMMANDS = [("audit", name) for name in ("right", "misfed", "wrong choice", "raised")]
COMMANDS += [
    ("diff", "right", name) for name in ("again", "other prompt", "wrong choice", "raised")
]


def all_that_it_gave(done):
    return "\n".join([done.stdout, done.stderr, *map(lambda it: it.read_text(), files(done))])


def files(done):
    return list(done.folder.iterdir()) if done.folder.exists() else []


def test_no_text_and_no_id_is_printed_or_stored_unless_it_is_asked_for(gate, runs):
    prompt, card = runs
    in_a_list = "|".join(r",\s*".join(map(str, ids[:3])) for ids in (prompt, card))
    secrets = re.compile(rf"{CARD[:4]}-|zebra|\bid \d|{in_a_list}")
    for command in COMMANDS:
        hidden, shown = gate.judged(*command), gate.judged(*command, "--show-text")
        assert hidden.code == shown.code == (command[-1] not in ("right", "again")), command
        assert not secrets.search(all_that_it_gave(hidden)), command
        assert not secrets.search(gate(*command).stdout), command
        assert secrets.search(all_that_it_gave(shown)), command
        assert {stat.S_IMODE(path.stat().st_mode) for path in files(shown)} == {0o600}
    assert CARD in gate("audit", "right", "--show-text").stdout
    assert gate.judged("audit", "right").case["new_tokens"] == len(card)
