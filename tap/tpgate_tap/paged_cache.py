"""Reads rows of a paged KV cache, in whatever order its attention back end keeps a block."""

from collections.abc import Callable

import torch
from torch import Tensor

from .step import DTYPES

# Every floating-point type, FP8 too, holds the whole numbers below this exactly.
BASE = 16
FP8 = torch.float8_e4m3fn
# Rows are checksummed this many elements at a time.
SLAB_ELEMENTS = 1 << 23

# It stores keys and values, each as [token, channel] in f32, in the first layer's first slots.
Store = Callable[[Tensor, Tensor], None]


class UnknownLayout(Exception):
    pass


def find_offsets(cache: Tensor, parts: int, widths: tuple[int, int], store: Store) -> Tensor:
    """Where each element is in its block, as [part, token, channel].

    The engine's own kernel stores every element's number in the first block, a digit at a time, and
    the block is then put back as it was.
    """
    block, device = cache[0], cache.device
    numbers = torch.arange(1, block.numel() + 1, device=device).view(
        parts, -1, sum(widths) // parts
    )
    found, earlier, place = torch.zeros(block.shape, dtype=torch.int64), block.clone(), 1
    try:
        while place <= block.numel():
            block.zero_()
            store(*torch.cat([*(numbers // place % BASE).float()], 1).tensor_split([widths[0]], 1))
            found += block.cpu().float().long() * place
            place *= BASE
    finally:
        block.copy_(earlier)
    stored, order = found.flatten().sort()
    if not torch.equal(stored, numbers.flatten().cpu()):
        raise UnknownLayout("a block does not hold its tokens' keys and values as they are given")
    indices = torch.unravel_index(order, block.shape)
    offsets = torch.stack([it * step for it, step in zip(indices, block.stride(), strict=True)])
    return offsets.sum(0).view(numbers.shape)


def run_length(offsets: Tensor, block_stride: int) -> int:
    """How many neighbouring channels always lie side by side, and so can be copied as one."""

    def fits(length: int) -> bool:
        runs = offsets.view(-1, length)
        is_aligned = block_stride % length == 0 and not (runs[:, 0] % length).any()
        return is_aligned and torch.equal(runs, runs[:, :1] + torch.arange(length))

    width = offsets.shape[2]
    return next(it for it in range(width, 0, -1) if width % it == 0 and fits(it))


class PagedCache:
    """`layers` has each layer's cache, with the blocks as its first dimension. `widths` are those
    of a token's keys and values. If they are equal, each is a part of what is read, and otherwise
    they are side by side in one part. If it `has_gaps`, the slot -1 stands for a row of zeros.

    Slots are given as [group, token], and `groups` says which group each layer has."""

    def __init__(
        self,
        layers: list[Tensor],
        widths: tuple[int, int],
        store: Store,
        has_gaps: bool = False,
        groups: list[int] | None = None,
    ) -> None:
        first, self._has_gaps = layers[0], has_gaps
        self._groups = groups or [0] * len(layers)
        kinds = {(it.shape, it.stride(), it.dtype) for it in layers}
        if len(kinds) > 1:
            raise UnknownLayout("its layers differ in shape or type")
        if not first.is_floating_point() or first.dtype not in [*DTYPES, FP8]:
            raise UnknownLayout(f"it is in {first.dtype}")
        if first.dim() not in (3, 4) or first[0].numel() % sum(widths):
            raise UnknownLayout(f"its shape is {list(first.shape)}")
        self.widths, self.device = widths, first.device
        self._parts = 2 if widths[0] == widths[1] else 1
        offsets = find_offsets(first, self._parts, widths, store)
        # That of the rows that it gives. bf16 holds each value of FP8 exactly.
        self.dtype = torch.bfloat16 if first.dtype == FP8 else first.dtype
        self._run = run = run_length(offsets, first.stride(0))
        self._offsets = (offsets[..., ::run] // run).to(self.device)
        self._block_runs = first.stride(0) // run
        runs = (len(first) - 1) * self._block_runs + int(offsets.max()) // run + 1
        self._layers = [it.as_strided((runs, run), (run, 1)) for it in layers]
        row_bytes = sum(widths) * self.dtype.itemsize
        self._weights = torch.arange(1, row_bytes, 2, dtype=torch.int32, device=self.device)

    def shape(self, tokens: int) -> tuple[int, ...]:
        return len(self._layers), self._parts, tokens, sum(self.widths) // self._parts

    def gather(self, slots: Tensor, out: Tensor) -> Tensor:
        """Copies the rows of some slots into `out`, which has the `shape` for that many."""
        size = self._offsets.shape[1]
        runs = [
            (self._offsets[:, it % size] + (it // size * self._block_runs)[:, None]).view(-1)
            for it in slots.clamp(min=0)
        ]
        outs = out.view(len(out), -1, self._run)
        for layer, group, own in zip(self._layers, self._groups, outs, strict=True):
            if layer.dtype == FP8:
                own.copy_(layer.view(torch.uint8).index_select(0, runs[group]).view(FP8))
            else:
                torch.index_select(layer, 0, runs[group], out=own)
        return out.masked_fill_(slots[0, :, None] < 0, 0) if self._has_gaps else out

    def checksums(self, slots: Tensor, out: Tensor) -> None:
        """Fills `out`, which is [layer, slot] in int32. `docs/tap-format.md` defines a checksum."""
        each = max(1, SLAB_ELEMENTS // (sum(self.widths) * len(self._layers)))
        for some, own in zip(slots.split(each, dim=1), out.split(each, dim=1), strict=True):
            rows = torch.empty(self.shape(some.shape[1]), dtype=self.dtype, device=self.device)
            terms = self.gather(some, rows).view(torch.int16) * self._weights.view(
                self._parts, 1, -1
            )
            own.copy_(terms.sum((1, 3), dtype=torch.int32))
