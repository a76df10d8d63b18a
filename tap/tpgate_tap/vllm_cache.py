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
from .vllm_blocks import Blocks, attention_groups, slides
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


def cache_layer(attention: Any) -> Any:
    """The module within a block of attention that owns its cache."""
    return next(
        (it for it in attention.modules() if hasattr(it, "kv_cache") and hasattr(it, "impl")), None
    )


def cache_widths(layer: Any) -> tuple[int, int]:
    """Latent attention has a rotated key and a latent vector, which all heads share."""
    if hasattr(layer, "kv_lora_rank"):
        return layer.qk_rope_head_dim, layer.kv_lora_rank
    return (layer.num_kv_heads * layer.head_size,) * 2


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
        layers = [cache_layer(block.module) for block in sites.attention()]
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
        first, self.groups = layers[0], attention_groups(plan)
        groups = [plan.kv_cache_groups[at] for at in self.groups]
        group_of = {name: at for at, it in enumerate(groups) for name in it.layer_names}
        specs = [it.kv_cache_spec for it in groups]
        if len({it.block_size for it in specs}) != 1 or any(
            it.layer_name not in group_of for it in layers
        ):
            raise UnknownLayout("its layers have blocks of several kinds")
        # A stage of a pipeline may have no layer of some group.
        self._names = [next(iter(it.layer_names), first.layer_name) for it in groups]
        # It is that of the scheduler's blocks.
        self.block_size: int = specs[0].block_size * self.context.ranks
        # Blocks that fall out of this window are given to other requests.
        self._window = min(
            (it.sliding_window for it in specs if slides(it)),
            default=None,
        )

        is_fp8, dtype = str(first.kv_cache_dtype).startswith("fp8"), self._runner.dtype

        def store(keys: Tensor, values: Tensor) -> None:
            slots, update = (
                torch.arange(len(keys), device=keys.device),
                first.impl.do_kv_cache_update,
            )
            if hasattr(first, "kv_lora_rank"):
                latent, key = values.to(dtype).contiguous(), keys.to(dtype).contiguous()[:, None]
                update(latent, key, first.kv_cache, slots, first.kv_cache_dtype, first._k_scale)
                return
            given = (keys * first._k_scale, values * first._v_scale) if is_fp8 else (keys, values)
            by_head = (
                it.to(dtype).contiguous().view(len(it), first.num_kv_heads, -1) for it in given
            )
            update(first, *by_head, first.kv_cache, slots)

        # The first block is vLLM's null block, which no request has.
        self.paged = PagedCache(
            [it.kv_cache.view(FP8) if is_fp8 else it.kv_cache for it in layers],
            cache_widths(first),
            store,
            self.context.ranks > 1,
            [group_of[it.layer_name] for it in layers],
        )

    def keeps(self, length: int) -> bool:
        """Whether a request of this length has blocks for all its positions."""
        return 0 < length <= (self._window or length)

    def slots(self, blocks: Blocks, start: int, end: int) -> Tensor:
        each = [self.context.slots(it, self.block_size, start, end) for it in blocks]
        return to_device(np.stack(each), self.paged.device)

    def slots_of_step(self, rows: slice | Tensor) -> Tensor:
        if (state := self._runner.execute_model_state) is None:
            # The V1 runner keeps none before the last stage of a pipeline.
            tables = self._runner.input_batch.block_table
            each = [tables[at].slot_mapping.gpu for at in self.groups]
        else:
            by_layer = getattr(state, "slot_mappings_by_layer", None) or state.slot_mappings
            each = [by_layer[name] for name in self._names]
        return each[0][rows][None] if len(each) == 1 else torch.stack([it[rows] for it in each])
