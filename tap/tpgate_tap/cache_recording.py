"""A recording of the KV cache that only grows. A compiled engine makes one after another."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64

from .folder import create_private, write_at
from .journal import Line, line
from .recording import Recording, Setup
from .request import Request, Segment, runs
from .sites import HEAD, Sites
from .step import DTYPES, Entry

Bytes = NDArray[np.uint8]


def bytes_of(tensor: Tensor) -> Bytes:
    """A view in which the last dimension counts bytes."""
    view: Bytes = tensor.view(torch.uint8).numpy()
    return view


def margin(checksums: NDArray[np.uint32]) -> list[int]:
    """Reduces each row of a matrix to one checksum."""
    weights = np.arange(1, 2 * checksums.shape[1], 2, dtype=np.uint32)
    sums: list[int] = (checksums * weights).sum(1, dtype=np.uint32).tolist()
    return sums


def layout_of(
    sites: Sites, widths: tuple[int, int], hidden: int, top: int, dtype: torch.dtype
) -> list[Entry]:
    """The tensors of a step. With a `hidden` size of 0, it has no last hidden states."""
    name = DTYPES[dtype]
    cache = [
        Entry(it.path, of, name, width)
        for it in sites.attention()
        for of, width in zip(("keys", "values"), widths, strict=True)
    ]
    last = [Entry(HEAD, "input", name, hidden)] if hidden else []
    return [
        *cache,
        *last,
        Entry(HEAD, "top_ids", "i32", top),
        Entry(HEAD, "top_logits", "fp32", top),
    ]


class CacheRecording(Recording):
    """Its records wait until `flush`. `model` is from `arithmetic.describe`."""

    def __init__(self, sites: Sites, setup: Setup, model: dict[str, object]) -> None:
        super().__init__(sites, setup)
        self._file, self._size = create_private(setup.folder / f"rank-{setup.rank}.bin"), 0
        self._waiting = [line("model", model)]
        self._layout: list[Entry] = []

    def _write(self, *lines: Line) -> None:
        self._waiting += lines

    def flush(self) -> None:
        lines, self._waiting = self._waiting, []
        super()._write(*(lines if self.lost is None else []))

    def _held(self) -> Iterable[Request]:
        return ()

    def enter(self, request: Request) -> None:
        if not request.is_held:
            request.is_held = True
            self._write(line("request", request.record(), request))

    def add(
        self, segment: Segment, layout: list[Entry], tensors: list[Bytes], logit_rows: list[int]
    ) -> None:
        """Writes a step of one segment. Its first row must be `served.tokens`."""
        count, request = len(segment.tokens), segment.request
        self.served.steps, self.served.tokens = self.served.steps + 1, self.served.tokens + count
        request.length = segment.start + count
        data = np.concatenate([tensor.reshape(-1) for tensor in tensors]).data
        write_at(self._file, data, self._size)
        if layout is not self._layout:
            self._layout = layout
            self._write(line("layout", [entry.record() for entry in layout]))
        step = {"segments": [segment.record()], "rows": count, "logits": logit_rows}
        place = {"offset": self._size, "digest": xxh3_64(data).hexdigest()}
        self._write(line("step", step | place, request))
        self._size += len(data)

    def reread(self, request: Request, rows: list[int], checksums: Tensor, at_hit: bool) -> None:
        """Records what the cache now holds in place of these rows, a request's first."""
        each = checksums.numpy()[:, : len(rows)].view(np.uint32)
        record = {"request": request.name, "at_hit": at_hit, "rows": runs(rows)}
        margins = {"by_layer": margin(each), "by_position": margin(each.T)}
        self._write(*self._about(request, "reread", record | margins))

    def close(self, interrupted: bool = False) -> None:
        self.guarded(self.flush)()
        super().close(interrupted)
        self._file.close()
