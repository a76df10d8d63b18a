"""Collects the tensors of one forward pass, and writes each request's rows to its own block."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .request import Segment
from .shard import local
from .sites import HEAD
from .sketch import TOP_LOGITS, sketch
from .tensor_file import Block, TensorFile

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}
# Tensors are sketched and written together, once this many elements wait. On a CPU they should
# still be in the cache. On a GPU each write makes the host wait, so there should be few.
CPU_BATCH, GPU_BATCH = 1 << 19, 1 << 24


class Entry(NamedTuple):
    """One tensor of a step, as the journal's `layout` lists it."""

    module: str
    tensor: str
    dtype: str
    width: int
    # For a sketch, the type of the tensor that it is of.
    of: str | None = None
    edges: list[int] | None = None

    def record(self) -> dict[str, object]:
        return {key: value for key, value in self._asdict().items() if value is not None}


class Step:
    """`size` is the number of rows in the engine's batch, and `segments` are those to record."""

    def __init__(self, file: TensorFile, key: int, segments: list[Segment], size: int) -> None:
        self.segments = segments
        self.blocks = [Block(file, len(segment.tokens)) for segment in segments]
        self.layout: list[Entry] = []
        # For each segment, those of its tokens that have logits.
        self.logit_rows: list[list[int]] = [[] for _ in segments]
        self._key, self._size = key, size
        self._kept = kept = [row for segment in segments for row in segment.batch_rows]
        is_prefix = kept == list(range(len(kept)))
        self._index = None if is_prefix else torch.tensor(kept, device="cpu")
        # How many rows of each waiting tensor belong to each segment.
        self._counts = [len(segment.tokens) for segment in segments]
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
        if len(self._kept) < self._size:
            rows = rows[: len(self._kept)]
        return rows.clone(memory_format=torch.contiguous_format) if copy else rows

    def begin_logits(self, place_of: dict[int, int], logits: torch.Tensor) -> torch.Tensor | None:
        """The recorded tokens' logits, which all tensors that are added from now on must match.

        `place_of` maps rows of the batch to rows of `logits`.
        """
        self.flush()
        places: list[int] = []
        for segment, own in zip(self.segments, self.logit_rows, strict=True):
            own += (at for at, row in enumerate(segment.batch_rows) if row in place_of)
            places += (place_of[segment.batch_rows[at]] for at in own)
        if not places:
            return None
        self._counts = [len(own) for own in self.logit_rows]
        return logits if places == list(range(len(logits))) else logits[places]

    def add_sketches(self, module: str, name: str, rows: torch.Tensor) -> None:
        self._add(Entry(module, name, "sketch", rows.shape[1], DTYPES.get(rows.dtype)), rows)

    def add_rows(
        self, module: str, name: str, rows: torch.Tensor, edges: list[int] | None = None
    ) -> None:
        rows = rows if rows.dtype in DTYPES else rows.float()
        self._add(Entry(module, name, DTYPES[rows.dtype], rows.shape[1], edges=edges), rows)

    def add_top_logits(self, values: torch.Tensor, ids: torch.Tensor) -> None:
        self.add_rows(HEAD, "top_ids", ids.int())
        self.add_rows(HEAD, "top_logits", values.float())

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

        sketched, tensors = {}, []
        to_sketch = [waiting for waiting in self._waiting if waiting[0]]
        for alike in set(map(kind, to_sketch)):
            parts = [waiting[1] for waiting in to_sketch if kind(waiting) == alike]
            sketched[alike] = iter(np.split(as_bytes(self._sketch(parts)), len(parts)))
        for waiting in self._waiting:
            tensors.append(next(sketched[kind(waiting)]) if waiting[0] else as_bytes(waiting[1]))
        self._waiting, self._elements = [], 0
        if tensors:
            self._write(tensors)

    def _write(self, tensors: Sequence[NDArray[np.uint8]]) -> None:
        edges = np.cumsum([0, *self._counts])
        # A step of decoding has many segments of one row, and one copy gathers all their bytes.
        single = [at for at, count in enumerate(self._counts) if count == 1]
        rows = np.concatenate([tensor[edges[single]] for tensor in tensors], axis=1)
        for at, row in zip(single, rows, strict=True):
            self.blocks[at].write(row.data)
        for at, count in enumerate(self._counts):
            for tensor in tensors if count > 1 else ():
                self.blocks[at].write(tensor[edges[at] : edges[at + 1]].reshape(-1).data)

    def records(self) -> list[dict[str, object]]:
        """The journal's `step` record for each segment. Nothing may be added after this."""
        self.flush()
        return [
            {
                "segments": [segment.record()],
                "first_row": segment.first_row,
                "rows": len(segment.tokens),
                "logits": logits,
                **block.finish(),
            }
            for segment, logits, block in zip(
                self.segments, self.logit_rows, self.blocks, strict=True
            )
        ]


def top_of_shard(
    logits: torch.Tensor, shard: dict[str, int], rank: int, whole: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest logits in a rank's own part of the vocabulary, and their ids."""
    width = shard.get("width", logits.shape[1])
    first = shard.get("first", 0 if whole and width >= logits.shape[1] else rank * width)
    own = logits[:, first : first + width] if whole else logits[:, :width]
    values, ids = own.topk(min(TOP_LOGITS, own.shape[1]))
    return values, ids + first


def batch_elements(like: torch.Tensor) -> int:
    return CPU_BATCH if like.is_cpu else GPU_BATCH


def as_bytes(rows: torch.Tensor) -> NDArray[np.uint8]:
    data: NDArray[np.uint8] = rows.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return data.reshape(len(rows), -1)
