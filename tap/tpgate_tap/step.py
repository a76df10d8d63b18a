"""Collects the tensors of one forward pass, and appends them to the rank's file of tensors."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

import torch
from xxhash import xxh3_64

from .shard import local
from .sketch import SKETCH_BYTES, sketch

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}
# Tensors are sketched and written together, once this many elements wait. On a CPU they should
# still be in the cache. On a GPU each write makes the host wait, so there should be few.
CPU_BATCH, GPU_BATCH = 1 << 19, 1 << 24


@dataclass
class Segment:
    """Consecutive tokens of one request in one step."""

    request: str
    start: int
    tokens: list[int]
    # The rows whose keys and values the positions before `start` were taken from, after a cache
    # hit. Rows are numbered from 0 through the whole recording.
    cached: list[int] = field(default_factory=list)

    def record(self) -> dict[str, object]:
        runs = groupby(enumerate(self.cached), key=lambda pair: pair[1] - pair[0])
        cached = [[rows[0][1], len(rows)] for rows in (list(run) for _, run in runs)]
        own = {"request": self.request, "start": self.start, "tokens": self.tokens}
        return {**own, "cached": cached} if cached else own


class Entry(NamedTuple):
    """One tensor of a step, as the journal's `layout` lists it."""

    module: str
    tensor: str
    dtype: str
    width: int
    edges: list[int] | None = None

    def record(self) -> dict[str, object]:
        return {key: value for key, value in self._asdict().items() if value is not None}


class Step:
    """`size` is the number of rows in the engine's batch, and `kept` lists those to record."""

    def __init__(
        self, file: BinaryIO, key: int, segments: list[Segment], size: int, kept: list[int]
    ) -> None:
        self.segments, self.kept = segments, kept
        self.layout: list[Entry] = []
        self.logit_rows: list[int] = []
        self.dtypes: set[torch.dtype] = set()
        self._file, self._key, self._size = file, key, size
        self._offset, self._digest = file.tell(), xxh3_64()
        self._index = None if kept[-1] == len(kept) - 1 else torch.tensor(kept, device="cpu")
        self._waiting: list[tuple[bool, torch.Tensor]] = []
        self._elements = 0
        self._buffer: torch.Tensor | None = None

    def rows(self, tensor: torch.Tensor | None, copy: bool = True) -> torch.Tensor | None:
        """The recorded tokens' rows, or None if the tensor does not have a row for each token.

        They are copied, since engines go on to change their tensors in place.
        """
        if tensor is None or tensor.dim() < 2:
            return None
        rows = local(tensor)
        if rows.dim() > 2:
            rows = rows.reshape(-1, rows.shape[-1])
        if rows.shape[0] != self._size:
            return None
        if self._index is not None:
            self._index = self._index.to(rows.device)
            return rows.index_select(0, self._index)
        if len(self.kept) < self._size:
            rows = rows[: len(self.kept)]
        return rows.clone(memory_format=torch.contiguous_format) if copy else rows

    def add_sketches(self, module: str, name: str, rows: torch.Tensor) -> None:
        self.dtypes.add(rows.dtype)
        self._add(Entry(module, name, "sketch", rows.shape[1]), rows)

    def add_rows(
        self, module: str, name: str, rows: torch.Tensor, edges: list[int] | None = None
    ) -> None:
        rows = rows if rows.dtype in DTYPES else rows.float()
        self._add(Entry(module, name, DTYPES[rows.dtype], rows.shape[1], edges), rows)

    def _add(self, entry: Entry, rows: torch.Tensor) -> None:
        self.layout.append(entry)
        self._waiting.append((entry.dtype == "sketch", rows))
        self._elements += rows.numel()
        if self._elements >= batch_elements(rows):
            self.flush()

    def _sketch(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Widens the rows into one buffer, since fresh memory costs more than the arithmetic."""
        count, width = sum(map(len, parts)), parts[0].shape[1]
        capacity = max(width, 2 * batch_elements(parts[0]))
        if count * width > capacity:
            slabs = (slab for part in parts for slab in part.split(capacity // width))
            return torch.cat([self._sketch([slab]) for slab in slabs])
        buffer = self._buffer
        if buffer is None or len(buffer) < count * width or buffer.device != parts[0].device:
            # An engine may enter and leave inference mode during a step.
            with torch.inference_mode(False):
                buffer = self._buffer = parts[0].new_empty(count * width, dtype=torch.float32)
        return sketch(torch.cat(parts, out=buffer[: count * width].view(count, width)), self._key)

    def flush(self) -> None:
        def kind(waiting: tuple[bool, torch.Tensor]) -> tuple[int, torch.device]:
            return waiting[1].shape[1], waiting[1].device

        sketched = {}
        to_sketch = [waiting for waiting in self._waiting if waiting[0]]
        for alike in set(map(kind, to_sketch)):
            parts = [waiting[1] for waiting in to_sketch if kind(waiting) == alike]
            sketched[alike] = as_bytes(self._sketch(parts))
        for waiting in self._waiting:
            if waiting[0]:
                rest, size = sketched[kind(waiting)], len(waiting[1]) * SKETCH_BYTES
                data, sketched[kind(waiting)] = rest[:size], rest[size:]
            else:
                data = as_bytes(waiting[1])
            self._digest.update(data)
            self._file.write(data)
        self._waiting, self._elements = [], 0

    def record(self) -> dict[str, object]:
        """The journal's `step` record. Nothing may be added after this."""
        self.flush()
        return {
            "segments": [segment.record() for segment in self.segments],
            "rows": len(self.kept),
            "logits": self.logit_rows,
            "offset": self._offset,
            "digest": self._digest.hexdigest(),
        }


def batch_elements(like: torch.Tensor) -> int:
    return CPU_BATCH if like.is_cpu else GPU_BATCH


def as_bytes(tensor: torch.Tensor) -> Any:
    return tensor.cpu().contiguous().view(torch.uint8).numpy().reshape(-1).data
