"""Input beyond a stated limit is refused within caps on memory and processor time.

The `data` tests of crates/manifest and crates/checkpoint try the other files and keys that have
these limits, without the caps.
"""

import json
import os
import subprocess

import pytest
import spoil
from gate import LAUNCH, TPGATE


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


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("text", ["a", "word ", " ", "東"])
def test_a_prompt_of_8_mib_is_refused_before_it_is_tokenised(gate, model, text, chat):
    repeat = {"text": text, "count": (8 << 20) // len(text.encode())}
    case = {"prompt": None, "prompt_repeat": repeat, "use_chat_template": chat}
    path = spoil.manifest(model.parent, model, case=case)
    gate.shell(f"ulimit -d 700000 -t 10; tpgate run {path}").refuses("too long", "40960")


def shard(model):
    """Gives each tensor a file of its own."""
    stored = (model / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    tensors = json.loads(stored[8:start])
    tensors.pop("__metadata__", None)
    for name, tensor in tensors.items():
        first, last = tensor["data_offsets"]
        header = json.dumps({name: tensor | {"data_offsets": [0, last - first]}}).encode()
        data = stored[start + first : start + last]
        (model / name).write_bytes(len(header).to_bytes(8, "little") + header + data)
    (model / "model.safetensors").unlink()
    spoil.write(model / "model.safetensors.index.json", {"weight_map": {it: it for it in tensors}})


def test_more_manifests_and_shards_than_file_descriptors_can_be_run(gate, model):
    shard(model)
    for number in range(520):
        spoil.manifest(gate.home / "many", model, f"m{number}", {"max_new_tokens": 1})
    assert "520 of 520" in gate.shell("ulimit -n 256; tpgate run many").exits(0).stdout


def test_a_night_keeps_no_file_descriptor_of_a_job_that_is_over(gate, model):
    count = 'ls /proc/"$(ps -o ppid= $PPID | xargs)"/fd | wc -l >> counts'
    (gate.home / "start").write_text(f'#!/bin/sh\n{count}\nexec {TPGATE} "$@"\n')
    (gate.home / "start").chmod(0o755)
    for number in range(7):
        spoil.manifest(gate.home / "many", model, f"m{number}", {"expected_prompt_tokens": 5})
    gate.shell("tpgate-launch nightly many --backend cpu -n 1 --tpgate start").exits(0)
    counts = [int(line) for line in (gate.home / "counts").read_text().split()]
    assert len(counts) == 7 and counts[-1] <= counts[0] + 2


@pytest.mark.parametrize("closed", ["pipes", pytest.param("descriptors", marks=pytest.mark.long)])
def test_closed_outputs_change_no_exit_code(gate, model, closed):
    case = ["--model", model, "--prompt", "Hi " * 300, "--max-new-tokens", 2]
    night = spoil.manifest(gate.home / "night", model, case={"expected_prompt_tokens": 5})
    wrong = ["--inject", "drop:rank=1"]
    many_receipts = ["--model", model, "--max-new-tokens", 2, "--inject", "slow:rank=0,by=0.1"]
    reader, writer = os.pipe()
    os.close(reader)
    script = 'exec "$@"' + (" >&- 2>&-" if closed == "descriptors" else "")
    for code, *words in [
        (0, TPGATE, *case, "--out", "good"),
        (0, LAUNCH, "-n", 2, *case, "--out", "launched"),
        (0, LAUNCH, "-n", 4, *many_receipts),
        (1, LAUNCH, "-n", 2, *case, *wrong, "--out", "bad"),
        (0, LAUNCH, "-n", 3, "controls", *case, *wrong),
        (0, LAUNCH, "nightly", night, "--backend", "cpu", "-n", 2),
        (0, TPGATE, "check", "launched"),
        (1, TPGATE, "check", "bad"),
        (0, TPGATE, "diff", "good", "launched"),
        (1, TPGATE, "replay", "bad", "--rank", 1),
        (0, TPGATE, "plan", "--model", model, "--world", 2),
        (0, TPGATE, "synth", "--like", model, "--to", "made"),
        (0, TPGATE, "schema", "verdict"),
        (0, TPGATE, "completions", "bash"),
        (0, TPGATE, "--help"),
        (2, TPGATE, "--no-such-flag"),
        (2, TPGATE, "run", "no-such.json"),
    ]:
        command = ["sh", "-c", script, "sh", *map(str, words)]
        done = subprocess.run(command, cwd=gate.home, stdout=writer, stderr=writer, timeout=120)
        assert done.returncode == code, words
    os.close(writer)
