"""Every family, sharded, against the unsharded model in transformers."""

import functools

import made
import pytest
import torch
import transformers
from gate import Gate

# 65 tokens with `<s>`, so that the last chunk of 64, 2 or 1 is a single token.
PROMPT = "Sixty-four tokens and the last id, with é, ½ and 東 in too.<last>."
DENSE, HYBRID = [1, 7, 64], [1, 2, 3, 7, 64]
MODELS = {
    made.llama: ("llama", DENSE),
    made.llama_fp16_linear_rope: ("llama", DENSE),
    made.qwen2_tied_yarn: ("qwen", DENSE),
    made.qwen2_28_heads: ("qwen2", DENSE),
    made.qwen3_bf16_indexed: ("qwen", DENSE),
    made.qwen3_biased_yarn: ("qwen3", DENSE),
    made.qwen3_negative_logits: ("qwen3", DENSE),
    made.qwen3_fp8: ("qwen3", DENSE),
    made.qwen3_fp8_whole_blocks: ("qwen3", [64]),
    made.qwen3_5_text: ("qwen3_5", HYBRID),
    made.qwen3_5_with_vision: ("qwen3_5", HYBRID),
    made.qwen3_8: ("qwen3_8", [7, 64]),
    made.qwen2_5_vl: ("qwen2_5_vl", [7, 64]),
    made.qwen3_vl: ("qwen_vl", [7, 64]),
    made.granite: ("granite", [7, 64]),
}
WORLDS = [1, 2, 3, 4]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One job for each model and world, which has a manifest for each chunk size."""
    gate = Gate(tmp_path_factory.mktemp("logits"))

    @functools.cache
    def prepare(maker):
        family, chunks = MODELS[maker]
        home = gate.home / maker.__name__
        maker(home / "model")
        for chunk in chunks:
            # The second case would inherit any state that the first left behind.
            first = dict(prompt=PROMPT, max_new_tokens=5)
            second = dict(
                name=f"next-{chunk}", prompt="Hi", max_new_tokens=2, use_chat_template=True
            )
            fields = dict(family=family, precision="fp32", prefill_chunk=chunk)
            made.manifest(home, f"first-{chunk}", home / "model", first, second, **fields)
        return home

    @functools.cache
    def run(maker, world, *flags):
        home = prepare(maker)
        return home / "model", gate.judged("run", home, "--save-logits", *flags, ranks=world)

    return run


def assert_close(model, done, chunks):
    reference = model / "plain" if (model / "plain").exists() else model
    for order in ["first", "next"]:
        wanted = made.theirs(reference, made.case_of(done.exits(0), f"{order}-64"))
        for name in [f"{order}-{chunk}" for chunk in chunks]:
            assert made.distance(made.saved(done, name), wanted) <= 1e-4, name
            case = made.case_of(done, name)
            assert case["token_ids"] == wanted.argmax(-1).tolist()
            assert "output" in case["checks_run"]


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("maker", MODELS)
def test_fp32_logits_are_within_1e_4_of_transformers(run, maker, world):
    assert_close(*run(maker, world), MODELS[maker][1])


def test_28_query_and_4_kv_heads_run_on_8_ranks(run):
    assert_close(*run(made.qwen2_28_heads, 8, "--case", "first-64", "--case", "next-64"), [64])


def test_the_prompt_has_the_last_id_and_leaves_a_chunk_of_one(run):
    prompt = made.case_of(run(made.llama, 1)[1], "first-64")["prompt_token_ids"]
    assert made.VOCAB - 1 in prompt and len(prompt) % 64 == 1


def test_the_negative_model_has_no_logit_that_zero_padding_would_lose_to(run):
    assert made.saved(run(made.qwen3_negative_logits, 3)[1], "first-64").max() < 0


@pytest.mark.parametrize(
    "precision, finest, coarsest", [("fp16", 1e-4, 1e-2), ("bf16", 2e-3, 8e-2)]
)
@pytest.mark.parametrize("maker", [made.llama, made.qwen3_fp8, made.qwen3_5_text])
def test_half_precision_really_rounds_and_still_passes(run, maker, precision, finest, coarsest):
    model, done = run(maker, 3, "--precision", precision, "--case", "first-7")
    reference = model / "plain" if (model / "plain").exists() else model
    wanted = made.theirs(reference, done.exits(0).case)
    assert finest < made.distance(made.saved(done, "first-7"), wanted) < coarsest


def test_a_query_key_product_beyond_fp16_does_not_overflow(gate, tmp_path):
    model = tmp_path / "model"
    made.create(model, made.dense("qwen2", 4, 2, num_hidden_layers=1, rope_theta=1e12))

    def inflate(tensors):
        # Biases in each head's slowest rotary pair make every product about 300 * 300.
        for name in ["q_proj", "k_proj"]:
            tensors[f"model.layers.0.self_attn.{name}.bias"][7::16] = 300
            tensors[f"model.layers.0.self_attn.{name}.weight"][7::16] = 0

    made.edit_tensors(model, inflate)
    flags = ["--prompt", PROMPT, "--max-new-tokens", 3, "--precision", "fp16", "--save-logits"]
    done = gate.judged("run", "--model", model, *flags, ranks=2).exits(0)
    assert made.distance(made.saved(done, "prompt"), made.theirs(model, done.case)) < 2e-2


@pytest.mark.parametrize("world", WORLDS)
def test_an_embedding_is_the_last_tokens_normalised_state(gate, tmp_path, world):
    model = tmp_path / "model"
    made.qwen3_embedder(model)
    for chunk in HYBRID:
        fields = dict(task="embedding", precision="fp32", prefill_chunk=chunk)
        made.manifest(tmp_path, f"embed-{chunk}", model, dict(prompt=PROMPT), **fields)
    done = gate.judged("run", tmp_path, "--save-logits", ranks=world).exits(0)
    encoder = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    last = encoder(torch.tensor([done.case["prompt_token_ids"]])).last_hidden_state[0, -1]
    for chunk in HYBRID:
        ours = made.saved(done, f"embed-{chunk}", "embedding").flatten()
        assert made.distance(ours, last / last.norm()) <= 1e-4
        assert "output" in made.case_of(done, f"embed-{chunk}")["checks_run"]
