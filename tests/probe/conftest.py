import llama_server
import pytest
import torch
import transformers


@pytest.fixture(scope="session")
def ggufs(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="session")
def model(smollm2, ggufs):
    """A small seeded Llama with SmolLM2's tokenizer. conda-forge's llama.cpp has no vector
    instructions, and takes 40 s for a short probe of SmolLM2 itself."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}
    config = transformers.AutoConfig.from_pretrained(smollm2, initializer_range=0.12, **sizes)
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    # Like a trained model, it mostly writes whole characters.
    is_whole = [tokenizer.decode([it]).isascii() for it in range(config.vocab_size)]
    made.lm_head.weight.data *= 3 * torch.tensor(is_whole)[:, None]
    made.save_pretrained(ggufs / "model")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        (ggufs / "model" / name).write_bytes((smollm2 / name).read_bytes())
    return ggufs / "model"


@pytest.fixture(scope="session")
def serve(model, ggufs):
    def serve(kind="bf16", *flags):
        gguf = llama_server.convert(model, ggufs, kind)
        return llama_server.serving(gguf, "--ctx-size", 8192, "--threads", 1, *flags)

    return serve


@pytest.fixture(scope="session")
def llama(serve):
    with serve() as url:
        yield url


@pytest.fixture
def probe(gate, model, ggufs):
    """A short probe, which computes directions only if it is given `--world`."""

    def probe(url, *flags, **env):
        size = [] if {"--world", "--tokens"} & set(flags) else ["--tokens", 1000]
        size += [] if "--world" in flags else ["--no-directions"]
        words = ["probe", url, "--model", model, "--seed", 1, *size, *flags]
        return gate.judged(*words, env={"XDG_CACHE_HOME": str(ggufs), **env})

    return probe
