"""Records the KV cache of a model of transformers under `Tap`, and leaves its layers compiled."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .calls import Call
from .forward import ForwardWatch
from .hooks import first_activation
from .recorder import Recorder
from .shard import local
from .sites import HEAD, Sites

SLIDING_LAYERS = ("DynamicSlidingWindowLayer", "StaticSlidingWindowLayer")


def cache_widths(model: Module, found: Sites) -> tuple[int, int]:
    """Those of a token's keys and values on this rank. Raises `ValueError` if they are unknown."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "kv_lora_rank", None):
        return config.qk_rope_head_dim, config.kv_lora_rank
    first = next((getattr(it.module, "k_proj", None) for it in found.attention()), None)
    weight = getattr(first, "weight", None)
    # A packed projection has no `weight`.
    width = len(local(weight)) if isinstance(weight, Tensor) else getattr(first, "out_features", 0)
    if not hasattr(model, "config") or not width:
        raise ValueError(
            "`cache_only` needs a model of transformers, whose attention has a `k_proj`"
        )
    return width, width


class KeptUpdates:
    """Has a class of sliding cache layers keep the rows of its last update, of which its window may
    hold only some. It is removed as a hook is."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._update = layer, layer.update
        original = self._update

        def update(own: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
            own.tpgate_update = keys, values
            return original(own, keys, values, *args, **kwargs)

        layer.update = update

    def remove(self) -> None:
        self._layer.update = self._update


class CacheWatch(ForwardWatch):
    """Its hooks are on the decoder and on the LM head, so a graph that holds either ends there."""

    def _hook_layers(self) -> None:
        from transformers import cache_utils

        for name in SLIDING_LAYERS:
            if layer := getattr(cache_utils, name, None):
                self._handles.append(KeptUpdates(layer))

    def _wrap(self, hook: Any) -> Any:
        return torch.compiler.disable(self._recorder.guarded(hook))

    def _called(self, decoder: Module, args: Any, kwargs: Any) -> None:
        super()._called(decoder, args, kwargs)
        self._first_layer(decoder, (next(self._sites.embed.parameters()),), {})

    def _returned(self, decoder: Module, args: Any, output: Any) -> None:
        call, recorder = self._call, self._recorder
        super()._returned(decoder, args, output)
        if call is not None and output is not None and recorder.step is not None:
            add_cache(recorder, self._sites, call, output)


def add_cache(recorder: Recorder, sites: Sites, call: Call, output: Any) -> None:
    step, cache = recorder.step, getattr(output, "past_key_values", None) or call.cache
    hidden = first_activation(getattr(output, "last_hidden_state", output))
    assert step is not None and hidden is not None
    if not hasattr(cache, "layers"):
        for segment in step.segments:
            recorder.unfollowed(
                segment.request, "it ran without a KV cache, which is all that is recorded"
            )
        return
    new = slice(call.past or 0, (call.past or 0) + hidden.shape[1])
    for block in sites.attention():
        layer = cache.layers[block.layer]
        kept = vars(layer).pop("tpgate_update", None)
        keys, values = (
            map(local, kept)
            if kept
            else (local(it)[:, :, new] for it in (layer.keys, layer.values))
        )
        if hasattr(block.module, "kv_lora_rank"):
            keys, values = values, keys
            # transformers has put the first of every rotated pair before the second of any.
            if getattr(block.module.config, "rope_interleave", True):
                keys = keys.unflatten(3, (2, -1)).transpose(3, 4).flatten(3)
        for name, tensor in [("keys", keys), ("values", values)]:
            rows = step.rows(tensor.transpose(1, 2).flatten(2))
            if rows is not None:
                step.add_rows(block.path, name, rows)
    if recorder.rank == 0 and (rows := step.rows(hidden)) is not None:
        step.add_rows(HEAD, "input", rows)
