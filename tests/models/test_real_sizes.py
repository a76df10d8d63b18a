"""Real weights, full shapes and a full-length prompt."""

import shutil

import made
import pytest
import torch
import transformers
from gate import ROOT

MANIFESTS = ROOT / "manifests"
LONG = MANIFESTS / "synthetic" / "tiny-qwen3-32k.json"


def test_smollm2_on_four_ranks_gives_transformers_tokens(gate, smollm2):
    path = MANIFESTS / "llama" / "smollm2-135m.json"
    done = gate.judged("run", path, "--tier", "premerge", ranks=4).exits(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    for name, answer in [("france", "Paris"), ("third-chunk", "pumpkin")]:
        case = made.case_of(done, f"smollm2-135m-{name}")
        prompt = torch.tensor([case["prompt_token_ids"]])
        wanted = model.generate(prompt, max_new_tokens=14, do_sample=False)[0, prompt.shape[1] :]
        assert case["token_ids"] == wanted.tolist() and answer in case["text"]
    decode = transformers.AutoTokenizer.from_pretrained(smollm2).decode
    assert ["pumpkin" in decode(chunk) for chunk in prompt[0].split(64)] == [0, 0, 1, 0]


@pytest.mark.parametrize("name", ["qwen3-0.6b", "qwen35-0.8b"])
@pytest.mark.long
def test_full_shapes_pass_on_four_ranks_and_match_transformers(gate, tmp_path, name):
    model = tmp_path / "model"
    gate(
        "synth", "--like", ROOT / "manifests" / "synthetic" / "shapes" / name, "--to", model
    ).exits(0)
    try:
        flags = ["--prompt", "The capital of France", "--max-new-tokens", 2, "--chunk", 16]
        flags += ["--precision", "fp32", "--save-logits"]
        done = gate.judged("run", "--model", model, *flags, ranks=4).exits(0)
        assert made.distance(made.saved(done, "prompt"), made.theirs(model, done.case)) <= 1e-4
    finally:
        shutil.rmtree(model)


@pytest.mark.long
def test_32769_tokens_pass_in_513_chunks(gate):
    done = gate.judged("run", LONG, "--tier", "nightly", ranks=2).exits(0)
    assert done.stderr.count("tokens=32769 launches=513 max_chunk=64 kv_rows=40960") == 2
    assert not done.case["checks_not_run"]


def test_32769_tokens_fail_when_the_third_chunk_is_replayed(gate):
    done = gate.judged("run", LONG, "--inject", "replay_chunk:rank=all,chunk=2", ranks=2)
    done.blames("parity", [0, 1], op="embed", chunk=2)
    assert "output" in [finding["check"] for finding in done.verdict["findings"]]
