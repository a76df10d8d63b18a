"""How much of a checkpoint the ranks read, and that keeping weights changes no result."""

import json
import re

import pytest
from gate import MPIRUN, TPGATE

DENSE = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
MOE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
MOE = DENSE | MOE | {"moe_intermediate_size": 256, "intermediate_size": 256}


def synth(gate, config):
    (gate.home / "like.json").write_text(json.dumps(config))
    gate("synth", "--like", "like.json", "--to", "model").exits(0)
    return gate.home / "model" / "model.safetensors"


def reads(gate, tokens, *flags, spare):
    """The bytes that four ranks read, and the logits' digest."""
    folder, counted = gate.fresh(), ["sh", "-c", '"$@" && grep rchar /proc/$$/io', "sh", TPGATE]
    case = ["--model", "model", "--prompt", "a" * tokens, "--max-new-tokens", 2, "--out", folder]
    words = [*MPIRUN, "-n", 4, *counted, *case, *flags]
    done = gate.command(words, folder=folder, env={"TPGATE_SPARE_MEMORY": spare}).exits(0)
    total = sum(map(int, re.findall(r"rchar: (\d+)", done.stdout)))
    return total, done.case["logits_digest"]


@pytest.mark.parametrize(
    ("config", "flags"),
    [(DENSE, []), pytest.param(MOE, [], marks=pytest.mark.long), (MOE, ["--expert-parallel"])],
)
def test_the_checks_read_a_checkpoint_little_more_than_once(gate, config, flags):
    size = synth(gate, config).stat().st_size
    unchecked, digest = reads(gate, 1030, *flags, "--skip", "weights,parity", spare="1GiB")
    kept, kept_digest = reads(gate, 1030, *flags, spare="1GiB")
    streamed, streamed_digest = reads(gate, 1030, *flags, spare="0")
    assert digest == kept_digest == streamed_digest
    assert 1.0 < (kept - unchecked) / size < 1.4
    # Each of the two windows reads again, though only the experts that it uses.
    assert streamed > kept + size / 2


@pytest.mark.long
@pytest.mark.parametrize("spare", ["0", "3MiB", "1GiB"])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_fault_is_named_however_much_is_kept(gate, spare, rank):
    synth(gate, DENSE)
    fault = f"scale:rank={rank},layer=3,op=attention,by=1.0001"
    case = ["--model", "model", "--prompt", "Hello", "--max-new-tokens", 1, "--inject", fault]
    done = gate.judged(*case, ranks=3, env={"TPGATE_SPARE_MEMORY": spare})
    done.blames("parity", [rank], layer=3, op="attention")


def test_a_size_that_cannot_be_read_is_refused(gate):
    gate.judged(ranks=2, env={"TPGATE_SPARE_MEMORY": "plenty"}).refuses("TPGATE_SPARE_MEMORY")
