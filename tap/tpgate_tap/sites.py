"""Finds a decoder's parts, and where in its sequence a call starts."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

BLOCK = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp)")
CLOSING = ("o_proj", "out_proj", "down_proj")
POSITIONS = ("cache_position", "position_ids", "positions", "input_pos", "start_pos")


@dataclass
class Sites:
    """The modules to hook, with the paths that they have in a checkpoint."""

    decoder: Module
    embed: tuple[str, Module]
    blocks: list[tuple[str, Module, Module | None]]
    head: Module | None


def find(model: Module, names: Mapping[str, str]) -> Sites:
    modules = {
        ".".join(names.get(word, word) for word in path.split(".")): module
        for path, module in model.named_modules()
    }

    def named(name: str) -> str | None:
        return next((path for path in modules if path.split(".")[-1] == name), None)

    embed, head = named("embed_tokens"), named("lm_head")
    # A vision tower has layers too, so only those under the embedding's parent module count.
    prefix = (embed or "").removesuffix("embed_tokens")
    blocks = [
        (path, module, next(filter(None, (modules.get(f"{path}.{n}") for n in CLOSING)), None))
        for path, module in modules.items()
        if path.startswith(prefix) and BLOCK.fullmatch(path.removeprefix(prefix))
    ]
    if embed is None or not blocks:
        raise ValueError(
            f"{type(model).__name__} has no `embed_tokens` with `layers.N.self_attn` or "
            '`layers.N.mlp` beside it; map its names, as in names={"feed_forward": "mlp"}'
        )
    decoder = modules[prefix.rstrip(".")]
    return Sites(decoder, (embed, modules[embed]), blocks, modules[head] if head else None)


def starts_afresh(decoder: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call feeds position 0. False if the decoder tracks positions internally."""
    known = inspect.signature(decoder.forward).parameters
    given = {**dict(zip(known, args, strict=False)), **kwargs}
    cache = given.get("past_key_values")
    if cache is not None and hasattr(cache, "get_seq_length"):
        return bool(cache.get_seq_length() == 0)
    for name in POSITIONS:
        if given.get(name) is not None:
            return bool(torch.as_tensor(given[name]).flatten()[0] == 0)
    return cache is None and any(name in known for name in ("past_key_values", *POSITIONS))
