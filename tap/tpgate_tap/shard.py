"""Works out which part of a weight this rank holds, and what that part adds to a result."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from .sketch import signs

# It is given an all-reduce's input, and may return a function that is then given the result.
ReduceObserver = Callable[[torch.Tensor], Callable[[torch.Tensor], None] | None]
# `Pieces` works on this many elements at a time, since it widens them to 64 bits.
SLAB_ELEMENTS = 1 << 21


def local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return tensor.detach() if tensor.requires_grad else tensor


class ReduceWatch(TorchFunctionMode):
    """Shows each all-reduce of torch.distributed to an observer."""

    def __init__(self, observer: ReduceObserver) -> None:
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "allreduce" not in getattr(func, "__name__", "").replace("_", ""):
            return func(*args, **kwargs)
        given = args[0] if args else kwargs.get("tensor")
        if not isinstance(given, torch.Tensor):
            return func(*args, **kwargs)
        see_result = self._observer(given)
        returned = func(*args, **kwargs)
        # The result of any other form of the call is not ready when it returns.
        if see_result and func is dist.all_reduce and not kwargs.get("async_op"):
            see_result(given)
        return returned


def owned_range(weight: DTensor, dim: int) -> range:
    """The indices along `dim` that this rank holds."""
    owned = range(weight.shape[dim])
    for axis, placement in enumerate(weight.placements):
        if placement.is_shard(dim):
            each = -(-len(owned) // weight.device_mesh.size(axis))
            owned = owned[each * weight.device_mesh.get_local_rank(axis) :][:each]
    return owned


def describe(module: Any, dim: int) -> dict[str, int] | None:
    """How much of a weight's dimension this rank holds and, if that is known, where it begins."""
    # vLLM wraps each layer that can have a LoRA adapter.
    module = getattr(module, "base_layer", module)
    if indices := getattr(module, "shard_indices", None):
        # This is vLLM's embedding or LM head, whose weight ends in padding.
        return {"first": indices.org_vocab_start_index, "width": indices.num_org_elements}
    weight = getattr(module, "weight", None)
    if isinstance(weight, DTensor):
        owned = owned_range(weight, dim)
        return {"first": owned.start, "width": len(owned)}
    # vLLM may have replaced the weight with a packed one.
    if width := getattr(module, "input_size_per_partition", None):
        return {"width": width}
    # compressed-tensors leaves a `Linear` without its weight until the first call.
    if weight is None and isinstance(module, torch.nn.Linear):
        return {"width": (module.out_features, module.in_features)[dim]}
    plain = isinstance(weight, torch.Tensor) and weight.dim() == 2
    return {"width": module.weight.shape[dim]} if plain else None


class Pieces:
    """Splits a projection's result by ranges of input columns, so that any shardings compare."""

    def __init__(self, projection: Any, columns: range, width: int) -> None:
        weight = local(projection.weight)
        turn = signs(len(weight)).to(weight.device)
        # This avoids a matrix product, which autocast or TF32 would round.
        pairs = zip(turn.split(slab_rows(weight)), weight.split(slab_rows(weight)), strict=True)
        self._folded = torch.stack([(own[:, None] * slab).sum(0) for own, slab in pairs]).sum(0)
        bias = getattr(projection, "bias", None)
        self._bias = 0.0
        if bias is not None and columns.start == 0:
            self._bias = float((turn * local(bias).float()).sum())
        # The other run may be sharded by heads, by blocks of rows, or evenly.
        cuts = set(range(0, width, 64 if width >= 512 else 16))
        for world in range(2, 9):
            cuts.update(range(0, width, -(-width // world)))
        self.edges = sorted({columns.start, columns.stop, *(cut for cut in cuts if cut in columns)})
        self._last = torch.tensor(self.edges[1:], device=weight.device) - columns.start - 1

    @staticmethod
    def create(projection: Any, hidden: int, rank: int, world: int) -> "Pieces | None":
        """A plain weight is taken to be one of `world` equal shards, in rank order.

        Returns None if the weight is quantised, or is not sharded by its input columns.
        """
        weight = getattr(projection, "weight", None)
        if not isinstance(weight, torch.Tensor) or weight.element_size() < 2:
            return None
        if not weight.is_floating_point() or len(local(weight)) != hidden:
            return None
        if isinstance(weight, DTensor):
            columns, width = owned_range(weight, 1), weight.shape[1]
        else:
            each = weight.shape[1]
            columns, width = range(rank * each, (rank + 1) * each), world * each
        return Pieces(projection, columns, width) if columns else None

    def of(self, rows: torch.Tensor) -> torch.Tensor | None:
        first, stop = self.edges[0], self.edges[-1]
        if rows.shape[1] > stop - first:
            rows = rows[:, first:stop]
        if rows.shape[1] != len(self._folded):
            return None
        return torch.cat([self._of_slab(slab) for slab in rows.split(slab_rows(rows))])

    def _of_slab(self, rows: torch.Tensor) -> torch.Tensor:
        totals = (rows * self._folded).cumsum(1, dtype=torch.float64)[:, self._last] + self._bias
        return totals.diff(prepend=totals.new_zeros(len(rows), 1)).float()


def slab_rows(matrix: torch.Tensor) -> int:
    return max(1, SLAB_ELEMENTS // matrix.shape[1])
