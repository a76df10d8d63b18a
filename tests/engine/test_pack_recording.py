"""`tpgate pack` on a recording, and its replay by tpgate and by the script that comes with it."""

import contextlib
import io
import json
import runpy
import shutil
import sys
import tarfile

import handwritten
import made
import made_moe
import pytest
import torch
from handwritten import PROMPT, answer
from test_audit_cache import IDS, cached, load
from test_audit_faults import scaled
from test_audit_transformers import audited


def run_script(folder):
    """Its exit code and output. A process of its own would take seconds to import PyTorch."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as ended:
        runpy.run_path(str(folder / "replay.py"), run_name="__main__")
    return ended.value.code, printed.getvalue()


def packed(gate, source, *flags):
    pack, folder = gate.fresh(), gate.fresh()
    said = gate("pack", source, "--to", pack, *flags).exits(0).stdout
    with tarfile.open(pack) as tar:
        tar.extractall(folder, filter="data")
    return pack, folder, said


def assert_replays(gate, done, *flags, script=1):
    """Returns what the script printed. `script` is its exit code."""
    pack, folder, _ = packed(gate, done.folder, *flags)
    rank = (done.exits(1).verdict["blamed_ranks"] or [0])[0]
    again = gate("replay", pack, "--rank", rank).exits(1).stdout
    assert done.cause["message"].split(" wrong ")[1].split(",")[0] in again, again
    code, printed = run_script(folder)
    assert code == script, printed
    return printed


def test_a_pack_has_one_site_of_one_request_and_replays_without_the_checkpoint(gate, llama):
    def work(engine, tap):
        answer(engine, tap, "first-request")
        answer(engine, tap, "other-request", PROMPT[::-1])

    model = shutil.copytree(llama, gate.home / "model")
    setup = handwritten.Setup(spoil=scaled("layers.1.mlp", [1], 1.01))
    handwritten.run(model, gate.home / "run", work, setup, source=str(model))
    pack, folder, said = packed(gate, "run")
    assert "early layers" in said and pack.stat().st_mode & 0o077 == 0
    text = "".join(it.read_text() for it in folder.iterdir() if it.suffix in (".json", ".md"))
    ids = json.dumps(PROMPT[:6], separators=",:")[1:-1]
    assert "-request" not in text and ids not in "".join(text.split())
    summary = (folder / "summary.md").read_text()
    assert "rank 1 is wrong at layer 1 mlp" in summary and torch.__version__ in summary
    _, shown, _ = packed(gate, "run", "--show-text", "--case", "other-request")
    assert json.loads((shown / "request.json").read_text())["prompt_token_ids"] == PROMPT[::-1]
    gate("replay", "run", "--rank", 1).exits(1)

    shutil.rmtree(model), shutil.rmtree(gate.home / "run")
    assert "rank 1 is wrong at layer 1 mlp" in gate("replay", pack, "--rank", 1).exits(1).stdout
    assert "no difference" in gate("replay", pack, "--rank", 0).exits(0).stdout
    gate("replay", pack, "--rank", 3).refuses("--rank 3")
    done = gate.command([sys.executable, "-I", folder / "replay.py"]).exits(1)
    assert (
        "shows here too" in done.stdout and "def deltanet" not in (folder / "replay.py").read_text()
    )

    # With the engine's own weights, the script must find nothing.
    first, end = json.loads((folder / "site.json").read_text())["blocks"][0]["columns"][1]
    script = folder / "replay.py"
    wrong = f'T = load()\nT["layers.1.mlp.out"][:, {first}:{end}] *= 1.01\n'
    script.write_text(script.read_text().replace("T = load()\n", wrong))
    assert run_script(folder)[0] == 0


@pytest.mark.parametrize(
    ("tensor", "by", "script"),
    [
        ("layers.1.self_attn", 1.02, 1),
        ("layers.1.self_attn.heads", 1.05, 1),
        ("layers.0.post_attention_layernorm", 1.02, 1),
        ("layers.0.mlp.sum", 1.1, 1),
        ("layers.1.input_layernorm.added", 1.02, 2),
        ("norm", 1.02, 1),
    ],
)
def test_each_stage_of_an_eager_recording_replays(gate, audit, llama, tensor, by, script):
    assert_replays(gate, audit(spoil=scaled(tensor, [2], by)), "--model", llama, script=script)


def test_a_cached_prefix_comes_with_its_request(gate, audit, llama):
    def work(engine, tap):
        answer(engine, tap, "a")
        engine.layers[1].self_attn.o_proj.weight.mul_(1.03 if engine.rank.rank == 1 else 1)
        engine.copy_cache("a", "b")
        answer(engine, tap, "b", start=16)

    done = audit(work)
    assert "after a cache hit" in done.cause["message"]
    assert_replays(gate, done)


FAMILIES = {
    "experts": (made_moe.qwen3_5_moe, "layers.3.mlp"),
    "attention": (made.qwen3_5_text, "layers.3.self_attn"),
    "deltanet": (made.qwen3_5_text, "layers.1.linear_attn"),
    "multipliers": (made.granite, "layers.0.mlp"),
}


@pytest.mark.parametrize("record", [audited, cached], ids=["eager", "cache"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_script_finds_the_factor_on_each_kind_of_block(gate, kind, record):
    make, path = FAMILIES[kind]
    make(gate.home / "model")
    model = load(gate.home / "model", "float32")

    def spoil(_, args, out):
        return (out[0] * 1.02, *out[1:]) if isinstance(out, tuple) else out * 1.02

    model.model.get_submodule(path).register_forward_hook(spoil)
    printed = assert_replays(gate, record(gate, model, lambda: model(IDS[:, :100])))
    blamed = next(it for it in printed.splitlines() if it.endswith("<-"))
    assert float(blamed.split()[-2].rstrip("%")) == pytest.approx(2, abs=0.2), printed


def test_a_long_request_is_cut_after_its_first_wrong_tokens(gate, model):
    model.lm_head.weight.data *= 1.02
    done = audited(gate, model, lambda: model(torch.cat([IDS, IDS.flip(1)], 1)))
    assert_replays(gate, done)
    assert "256 tokens" in packed(gate, done.recording)[2]


def test_what_needs_token_ids_packs_a_summary_and_a_pass_packs_nothing(gate, audit, llama):
    done = audit(spoil=scaled("embed", [2], 1.02))
    pack, folder, said = packed(gate, done.folder)
    assert "no tensors" in said and {it.name for it in folder.iterdir()} == {
        "pack.json",
        "summary.md",
    }
    assert done.verdict["ranks"][2]["host"] + "," not in (folder / "summary.md").read_text()
    gate("replay", pack, "--rank", 2).refuses("no one site", "embed")
    gate("pack", audit().folder, "--to", "none").refuses("no finding")
