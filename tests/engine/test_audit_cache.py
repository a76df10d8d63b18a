"""`tpgate audit` on recordings of the KV cache alone, which `Tap` makes of real transformers."""

import json
import subprocess
import time
from functools import partial

import made
import made_moe
import pytest
import torch
import transformers
import transformers_traffic
from gate import TPGATE
from test_audit_transformers import assert_a_case_for_each_request, audited, families
from tpgate_tap import Tap, step, tap
from traffic import varied

IDS = torch.randperm(256, generator=torch.Generator().manual_seed(0))[None]
cached = partial(audited, cache_only=True)


def load(folder, dtype="bfloat16"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def send(gate, model, tokenizer, count):
    requests, folder = varied(tokenizer, count, longest_answer=6), gate.fresh()
    ways = [transformers_traffic.generate, transformers_traffic.reusing_a_prefix]
    with Tap(model, folder, cache_only=True), torch.no_grad():
        sent = [
            it for at in range(0, count, 4) for it in ways[at % 8 // 4](model, requests[at:][:4])
        ]
    assert_a_case_for_each_request(gate.judged("audit", folder, "--show-text"), sent)
    return folder


def test_clean_traffic_passes_on_each_family(gate, tmp_path):
    made_moe.qwen2_moe(tmp_path / "models/qwen2_moe")
    for folder in families(tmp_path / "models"):
        send(gate, load(folder), transformers.AutoTokenizer.from_pretrained(folder), 16)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 3e-3), ("float32", 1e-4)])
def test_a_finer_type_passes_and_shows_a_smaller_fault(gate, llama, dtype, size):
    send(gate, model := load(llama, dtype), transformers.AutoTokenizer.from_pretrained(llama), 16)
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out * (1 + size))
    cached(gate, model, lambda: model(IDS)).blames("parity", [0], layer=0, op="mlp")


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(
    ("op", "name"), [("mlp", "mlp.down_proj"), ("attention", "self_attn.o_proj")]
)
def test_a_factor_on_a_block_is_named_from_the_next_layers_cache(gate, model, layer, op, name):
    for tensor in model.model.layers[layer].get_submodule(name).parameters():
        tensor.data *= 1.02
    cached(gate, model, lambda: model(IDS)).blames("parity", [0], layer=layer, op=op)


def test_a_recurrent_block_is_named_from_the_attention_that_follows_it(gate, tmp_path):
    made.qwen3_5_text(tmp_path / "hybrid")
    model = load(tmp_path / "hybrid")
    model.model.layers[1].linear_attn.out_proj.weight.data *= 1.03
    cached(gate, model, lambda: model(IDS)).blames("parity", [0], layer=1, op="deltanet")


@pytest.mark.parametrize("name", ["lm_head", "model.norm"])
def test_a_wrong_head_or_final_norm_is_named(gate, model, name):
    model.get_submodule(name).register_forward_hook(lambda _, args, out: out * 1.02)
    done = cached(gate, model, lambda: model.generate(IDS, max_new_tokens=8))
    done.blames("parity", [0], layer=None, op="logits")


def test_swapped_caches_fail_at_the_first_layer(gate, model):
    def work():
        cache = model(torch.cat([IDS, IDS.flip(1)])[:, :40], use_cache=True).cache
        cache.reorder_cache(torch.tensor([1, 0]))
        model(torch.tensor([[5], [6]]), cache=cache)

    cached(gate, model, work).blames("parity", [], layer=0, token_index=40)


@pytest.mark.parametrize("lost", [None, 21])
def test_ranks_that_take_turns_to_store_a_token_are_judged_together(gate, monkeypatch, lost):
    """It stands in for decode context parallelism, which vLLM has only on GPUs."""
    made.create(gate.home / "model", made.dense("llama", 4, 1))
    model, add_rows, setup = load(gate.home / "model"), step.Step.add_rows, tap.Setup
    turns = {"cache": {"context_ranks": 2}}
    monkeypatch.setattr(tap, "Setup", lambda *args, **more: setup(*args, **more | turns))
    for rank in range(2):
        is_own = torch.tensor([[at % 2 == rank and at != lost] for at in range(IDS.shape[1])])

        def with_gaps(self, path, name, rows, is_own=is_own):
            add_rows(self, path, name, rows * is_own if name in ("keys", "values") else rows)

        monkeypatch.setattr(step.Step, "add_rows", with_gaps)
        with Tap(model, gate.home / "run", rank=rank, world=2, run_id="a", cache_only=True):
            model(IDS)
    done = gate.judged("audit", "run").exits(1 if lost else 0)
    assert not lost or (done.cause["layer"], done.cause["token_index"]) == (0, lost)


def test_a_run_without_a_cache_does_not_pass_and_diff_says_what_it_needs(gate, model):
    done = cached(gate, model, lambda: model(IDS, use_cache=False)).exits(1)
    assert "without a KV cache" in done.stdout
    gate("diff", done.recording, done.recording).refuses("only the KV cache")


def test_compiled_code_stays_compiled_and_its_own_fault_is_found(gate, model):
    """The eager recording of the same model runs past the fault."""
    mlp, plain = model.model.layers[1].mlp, model.model.layers[1].mlp.forward
    mlp.forward = lambda x: plain(x) * (1.02 if torch.compiler.is_compiling() else 1)
    compiled = torch.compile(model, backend="aot_eager")
    with torch.no_grad():
        cached(gate, model, lambda: compiled(IDS)).blames("parity", [0], layer=1, op="mlp")
        audited(gate, model, lambda: compiled(IDS)).exits(0)


def test_stored_measurements_are_judged_again(gate, model):
    model.model.layers[0].mlp.down_proj.weight.data *= 1.05
    done = cached(gate, model, lambda: model(IDS))
    again = gate.judged("check", done.folder).blames("parity", [0], layer=0, op="mlp")
    assert json.dumps(again.verdict["findings"]) == json.dumps(done.verdict["findings"])


def test_following_a_folder_that_never_gets_a_recording_is_no_pass(gate):
    words = ["timeout", "--preserve-status", "2", TPGATE, "audit", "none", "--follow"]
    assert "nothing was recorded" in gate.command(words).exits(1).stdout


def test_a_signal_that_is_delivered_twice_still_gives_the_verdict(gate):
    words = [TPGATE, "audit", "none", "--follow"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=gate.home, **pipes) as audit:
        assert "following" in audit.stderr.readline()
        for _ in range(2):
            time.sleep(0.05)
            audit.terminate()
        assert "nothing was recorded" in audit.communicate(timeout=30)[0]
