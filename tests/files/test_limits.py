"""Input beyond a stated limit is refused within caps on memory and processor time.

The `data` tests of crates/manifest and crates/checkpoint try the other files and keys that have
these limits, without the caps.
"""

import os

import pytest
import spoil
from gate import TPGATE


def capped(gate, *args):
    script = 'ulimit -d 2000000; ulimit -t 20; exec "$@"'
    return gate.command(["sh", "-c", script, "sh", TPGATE, *args], timeout=60)


def run(gate, model):
    return capped(gate, "run", "--model", model, "--prompt", "Hi", "--chat", "--out", gate.fresh())


def test_the_caps_leave_room_for_a_clean_run(gate, model):
    run(gate, model).exits(0)


def test_a_huge_file_in_a_checkpoint_is_not_read(gate, model):
    os.truncate(model / "tokenizer.json", 8 << 30)
    run(gate, model).refuses("tokenizer.json", "limit")


def test_a_huge_manifest_is_not_read(gate, model):
    os.truncate(spoil.manifest(model.parent, model), 8 << 30)
    capped(gate, "coverage", ".").refuses("case.json", "limit")


def test_a_huge_header_is_not_read(gate, model):
    (model / "model.safetensors").write_bytes((7 << 30).to_bytes(8, "little"))
    os.truncate(model / "model.safetensors", 8 << 30)
    run(gate, model).refuses("model.safetensors", "header")


@pytest.mark.parametrize("count, word", [(10**9, "limit"), (10**5, "40960")])
def test_a_huge_repeat_is_refused(gate, model, count, word):
    repeat = {"text": "a", "separator": " ", "count": count}
    path = spoil.manifest(model.parent, model, case={"prompt": None, "prompt_repeat": repeat})
    capped(gate, "run", path, "--out", gate.fresh()).refuses(word)


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
TEMPLATES = {
    "spins": (LOOP.replace("BODY", ""), "steps"),
    "prints": (LOOP.replace("BODY", "x" * 9999), "limit"),
    "doubles": (
        "{% set n = namespace(s='a') %}" + LOOP.replace("BODY", "{% set n.s = n.s ~ n.s %}"),
        "steps",
    ),
    "plods": (LOOP.replace("BODY", "{% set s = ('é' * 999999) | upper %}"), "steps"),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_runaway_template_is_stopped(gate, model, kind):
    source, word = TEMPLATES[kind]
    (model / "chat_template.jinja").write_text(source)
    run(gate, model).refuses("chat_template.jinja", word)


def test_an_absurd_number_of_layers_is_refused(gate, model):
    spoil.update(model / "config.json", num_hidden_layers=10**12)
    capped(gate, "plan", "--model", model, "--world", 2).refuses("num_hidden_layers")


def test_synth_refuses_a_tensor_that_no_memory_would_hold(gate, model):
    spoil.update(model / "config.json", hidden_size=1 << 17, vocab_size=1 << 22)
    capped(gate, "synth", "--like", model, "--to", "out").refuses("embed_tokens", "limit")
