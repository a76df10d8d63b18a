"""Finds the KV cache of a worker of vLLM, and the slots in it that a request has."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .background import to_device
from .paged_cache import PagedCache, UnknownLayout
from .sites import Sites
from .vllm_plugin import Unrecordable


class EngineCache:
    """`plan` is the runner's `kv_cache_config`."""

    def __init__(self, sites: Sites, plan: Any) -> None:
        layers = [getattr(block.module, "attn", None) for block in sites.attention()]
        kind = type(getattr(layers[0], "impl", None)).__name__ if layers else "this model"
        try:
            with torch.inference_mode():
                self._find(layers, plan)
        except UnknownLayout as why:
            raise Unrecordable(
                f"the tap does not know the KV cache of {kind}, since {why}; "
                "with --enforce-eager it needs none"
            ) from None

    def _find(self, layers: list[Any], plan: Any) -> None:
        if not layers or not all(
            hasattr(getattr(it, "impl", 0), "do_kv_cache_update") for it in layers
        ):
            raise UnknownLayout("its layers do not store keys and values in the usual way")
        first, names = layers[0], {layer.layer_name for layer in layers}
        groups = [at for at, it in enumerate(plan.kv_cache_groups) if names <= set(it.layer_names)]
        if not groups:
            raise UnknownLayout("its layers have blocks of several kinds")
        self.group, self._name = groups[0], first.layer_name
        spec = plan.kv_cache_groups[self.group].kv_cache_spec
        self.block_size: int = spec.block_size
        self._window: int | None = getattr(spec, "sliding_window", None)

        def store(keys: Tensor, values: Tensor) -> None:
            slots = torch.arange(len(keys), device=keys.device)
            by_head = (it.view(len(it), first.num_kv_heads, -1) for it in (keys, values))
            first.impl.do_kv_cache_update(first, *by_head, first.kv_cache, slots)

        # The first block is vLLM's null block, which no request has.
        width = first.num_kv_heads * first.head_size
        self.paged = PagedCache([layer.kv_cache for layer in layers], width, store)

    def keeps(self, length: int) -> bool:
        """Whether a request of this length has blocks for all its positions."""
        return 0 < length <= (self._window or length)

    def slots(self, blocks: list[int], start: int, end: int) -> Tensor:
        index, offsets = np.divmod(np.arange(start, end), self.block_size)
        return to_device(np.array(blocks)[index] * self.block_size + offsets, self.paged.device)

    def slots_of_step(self, state: Any) -> Tensor:
        """`state` is the runner's `execute_model_state`."""
        by_layer = getattr(state, "slot_mappings_by_layer", None) or state.slot_mappings
        slots: Tensor = by_layer[self._name]
        return slots
