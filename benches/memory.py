"""A rank's memory allowance: its shard and cache, its part of the reference's cache, one layer of
the reference, and a margin."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from engines import TPGATE, timed
from safetensors import safe_open

MARGIN = 200e6
BF16, F32 = 2, 4


def config_of(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_text())
    return dict(config.get("text_config", config))


def cache(config: dict[str, Any], tokens: int, kv_heads: int, state_heads: int) -> int:
    layers = config["num_hidden_layers"]
    full = layers // config.get("full_attention_interval", 1)
    dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    state = config.get("linear_key_head_dim", 0) * config.get("linear_value_head_dim", 0)
    keys_and_values = full * kv_heads * tokens * dim * 2 * BF16
    return int(keys_and_values + (layers - full) * state_heads * state * F32)


def largest_layer(folder: Path) -> int:
    sizes: Counter[str] = Counter()
    with safe_open(folder / "model.safetensors", "numpy") as tensors:
        for name in list(tensors.keys()):
            if layer := re.search(r"layers\.\d+", name):
                sizes[layer[0]] += math.prod(tensors.get_slice(name).get_shape()) * BF16
    return max(sizes.values())


def allowance(folder: Path, ranks: int, tokens: int, *flags: str, margin: float = MARGIN) -> float:
    """The allowance in MB of the rank that holds the most."""
    config = config_of(folder)
    plan, _ = timed([TPGATE, "plan", "--model", folder, "--world", ranks, "--json", *flags])

    def own(rank: dict[str, Any]) -> int:
        heads = rank["attention"]["shared"], rank["deltanet"]["own"]
        counts = (span["end"] - span["start"] for span in heads)
        return int(rank["weight_bytes"]) + cache(config, tokens, *counts)

    every_head = config["num_key_value_heads"], config.get("linear_num_value_heads", 0)
    history = cache(config, tokens, *every_head) / ranks
    most = max(map(own, json.loads(plan.stdout)["ranks"]))
    return (most + history + largest_layer(folder) + margin) / 2**20
