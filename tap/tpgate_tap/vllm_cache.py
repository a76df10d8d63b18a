"""Finds the KV cache of a worker of vLLM, and the slots in it that a request has."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.distributed import get_dcp_group

from .background import to_device
from .paged_cache import FP8, PagedCache, UnknownLayout
from .sites import Sites
from .vllm_plugin import Unrecordable


@dataclass(frozen=True)
class Context:
    """With context parallelism, `ranks` take turns to store `turn` tokens. This rank is `own`."""

    ranks: int
    own: int
    turn: int

    def slots(self, blocks: list[int], size: int, start: int, end: int) -> NDArray[np.int64]:
        """`size` is that of the scheduler's blocks. Another rank's token has the slot -1."""
        index, offsets = np.divmod(np.arange(start, end), size)
        turns, within = np.divmod(offsets, self.turn)
        slots = (
            np.array(blocks)[index] * (size // self.ranks)
            + turns // self.ranks * self.turn
            + within
        )
        return np.where(turns % self.ranks == self.own, slots, -1)


class EngineCache:
    def __init__(self, sites: Sites, runner: Any) -> None:
        self._runner, plan, parallel = (
            runner,
            runner.kv_cache_config,
            runner.vllm_config.parallel_config,
        )
        ranks = parallel.decode_context_parallel_size
        own = get_dcp_group().rank_in_group if ranks > 1 else 0
        self.context = Context(ranks, own, parallel.cp_kv_cache_interleave_size)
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
        # It is that of the scheduler's blocks.
        self.block_size: int = spec.block_size * self.context.ranks
        self._window: int | None = getattr(spec, "sliding_window", None)

        is_fp8, dtype = str(first.kv_cache_dtype).startswith("fp8"), self._runner.dtype

        def store(keys: Tensor, values: Tensor) -> None:
            slots = torch.arange(len(keys), device=keys.device)
            given = (keys * first._k_scale, values * first._v_scale) if is_fp8 else (keys, values)
            by_head = (it.to(dtype).view(len(it), first.num_kv_heads, -1) for it in given)
            first.impl.do_kv_cache_update(first, *by_head, first.kv_cache, slots)

        # The first block is vLLM's null block, which no request has.
        width = first.num_kv_heads * first.head_size
        self.paged = PagedCache(
            [it.kv_cache.view(FP8) if is_fp8 else it.kv_cache for it in layers],
            width,
            store,
            self.context.ranks > 1,
        )

    def keeps(self, length: int) -> bool:
        """Whether a request of this length has blocks for all its positions."""
        return 0 < length <= (self._window or length)

    def slots(self, blocks: list[int], start: int, end: int) -> Tensor:
        return to_device(self.context.slots(blocks, self.block_size, start, end), self.paged.device)

    def slots_of_step(self) -> Tensor:
        if (state := self._runner.execute_model_state) is None:
            # The V1 runner keeps none before the last stage of a pipeline.
            by_layer = {
                self._name: self._runner.input_batch.block_table[self.group].slot_mapping.gpu
            }
        else:
            by_layer = getattr(state, "slot_mappings_by_layer", None) or state.slot_mappings
        slots: Tensor = by_layer[self._name]
        return slots
