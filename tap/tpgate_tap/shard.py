"""Works out what one rank's shard contributes to a block's result."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from .sketch import encode, signs


def local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class ReduceWatch(TorchFunctionMode):
    """Calls `see` with the input of each all-reduce, before the result overwrites it."""

    def __init__(self, see: Callable[[torch.Tensor], None]) -> None:
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "allreduce" in getattr(func, "__name__", "").replace("_", ""):
            given = args[0] if args else kwargs.get("tensor")
            if isinstance(given, torch.Tensor):
                self._see(given)
        return func(*args, **kwargs)


def owned_columns(weight: torch.Tensor, rank: int, world: int) -> tuple[range, int] | None:
    """This rank's input columns of a projection, and how many the whole model has.

    A plain tensor is assumed to be one of `world` equal shards, in rank order. Returns None if the
    weight is not sharded by input columns.
    """
    if not isinstance(weight, DTensor):
        width = weight.shape[1]
        return range(rank * width, (rank + 1) * width), world * width
    columns = range(weight.shape[1])
    for axis, placement in enumerate(weight.placements):
        if placement.is_shard(1):
            each = -(-len(columns) // weight.device_mesh.size(axis))
            first = each * weight.device_mesh.get_local_rank(axis)
            columns = columns[first : first + each]
        elif not placement.is_replicate():
            return None
    return columns, weight.shape[1]


class Pieces:
    """Splits a projection's result by ranges of input columns, so that any shardings compare."""

    def __init__(self, projection: Any, columns: range, width: int) -> None:
        weight = local(projection.weight).float()
        turn = signs(len(weight)).to(weight.device)
        # This avoids a matrix product, which autocast or TF32 would round.
        self._folded = (turn[:, None] * weight).sum(0)
        bias = getattr(projection, "bias", None)
        self._bias = 0.0
        if bias is not None and columns.start == 0:
            self._bias = float((turn * local(bias).float()).sum())
        # The other run may be sharded by heads, by blocks of rows, or evenly.
        cuts = set(range(0, width, 64 if width >= 512 else 16))
        for world in range(2, 9):
            cuts.update(range(0, width, -(-width // world)))
        self.edges = sorted({columns.start, columns.stop, *(cut for cut in cuts if cut in columns)})

    def of(self, rows: torch.Tensor) -> str | None:
        first, stop = self.edges[0], self.edges[-1]
        if rows.shape[1] > stop - first:
            rows = rows[:, first:stop]
        if rows.shape[1] != len(self._folded):
            return None
        runs = (rows.float() * self._folded).split([b - a for a, b in pairwise(self.edges)], dim=1)
        pieces = torch.stack([run.sum(1) for run in runs], dim=1)
        pieces[:, 0] += self._bias
        return encode(pieces)
