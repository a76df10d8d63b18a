"""Records which checkpoint the engine loaded, and the config that it computes by.

It digests the files and not the weights in memory. That is how `audit` tells another checkpoint,
which is the user's mistake, from a wrong shard, which is the engine's.
"""

import json
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

READ_BYTES = 1 << 20
# The keys of a config that change what a model computes, and none of its shapes.
SETTINGS = (
    "attention_multiplier",
    "attn_logit_softcapping",
    "embedding_multiplier",
    "final_logit_softcapping",
    "hidden_act",
    "is_causal",
    "logits_scaling",
    "max_position_embeddings",
    "max_window_layers",
    "n_group",
    "norm_topk_prob",
    "num_experts_per_tok",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "routed_scaling_factor",
    "sliding_window",
    "swiglu_limit",
    "topk_group",
    "use_sliding_window",
)


def find_folder(model: str, revision: str | None) -> Path | None:
    if Path(model).is_dir():
        return Path(model).resolve()
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    names = json.loads(index.read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


@lru_cache(maxsize=256)
def digests(path: Path, _changed_ns: int) -> dict[str, str]:
    """Every rank digests every tensor, since it cannot know which others share its copy."""
    found = {}
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        for name in sorted(header.keys() - {"__metadata__"}):
            start, end = header[name]["data_offsets"]
            file.seek(8 + length + start)
            digest = xxh3_64()
            for at in range(start, end, READ_BYTES):
                digest.update(file.read(min(READ_BYTES, end - at)))
            found[name] = digest.hexdigest()
    return found


def describe(model: str, revision: str | None) -> dict[str, object]:
    """The journal's `checkpoint`. It has no digests if the weights are not in local safetensors."""
    folder, tensors = find_folder(model, revision), dict[str, str]()
    try:
        for path in weight_files(folder) if folder else []:
            tensors |= digests(path, path.stat().st_ctime_ns)
    except (OSError, ValueError, KeyError, struct.error):
        tensors = {}
    if folder and folder.parent.name == "snapshots" and not Path(model).is_dir():
        model = f"{model}@{folder.name}"
    elif folder:
        model = str(folder)
    return {"model": model, "folder": folder and str(folder), "digests": tensors}


def describe_config(config: Any) -> dict[str, object] | None:
    """The journal's `config`, from a config of transformers."""
    if not hasattr(config, "get_text_config"):
        return None
    settings = config.get_text_config().to_dict()
    own = {key: settings[key] for key in SETTINGS if key in settings}
    plain: dict[str, Any] = json.loads(json.dumps(own, default=str), parse_constant=str)
    for rope in (plain.get("rope_parameters"), plain.get("rope_scaling")):
        # vLLM's DeepSeek writes its own names for YaRN into the config.
        if isinstance(rope, dict) and str(rope.get("rope_type")).startswith("deepseek_"):
            rope["rope_type"] = "yarn"
    return plain
