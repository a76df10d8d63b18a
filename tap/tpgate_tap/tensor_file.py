"""A rank's file of tensors. It is divided into pages, which a dropped request leaves to others."""

import fcntl
import heapq
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from .folder import create_private, write_at


class TensorFile:
    def __init__(self, path: Path, page_bytes: int) -> None:
        self.file, self.page_bytes = create_private(path), page_bytes
        self._free: list[int] = []
        self._pages = 0

    def size(self) -> int:
        return self._pages * self.page_bytes

    def take_page(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._pages += 1
        return self._pages - 1

    def release(self, pages: list[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)

    @contextmanager
    def unless_being_read(self) -> Iterator[bool]:
        """Gives whether requests may be dropped. An audit locks the file to keep them in place."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except OSError as error:
            # Any other error means that the file system has no locks.
            is_free = not isinstance(error, BlockingIOError)
        try:
            yield is_free
        finally:
            with suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_UN)


class Block:
    """The bytes of one segment. `pages` are set aside first, so that they tend to be neighbours."""

    def __init__(self, file: TensorFile, pages: int) -> None:
        self.pages = [file.take_page() for _ in range(pages)]
        self.size = 0
        self._file, self._digest = file, xxh3_64()

    def write(self, data: Any) -> None:
        self._digest.update(data)
        while len(self.pages) * self._file.page_bytes < self.size + len(data):
            self.pages.append(self._file.take_page())
        for offset, length in self._extents(self.size, self.size + len(data)):
            write_at(self._file.file, data[:length], offset)
            data, self.size = data[length:], self.size + length

    def _extents(self, start: int, end: int) -> list[list[int]]:
        """Where a range of its bytes is in the file, as offsets and lengths."""
        extents, each = list[list[int]](), self._file.page_bytes
        while start < end:
            page, within = divmod(start, each)
            offset, length = self.pages[page] * each + within, min(each - within, end - start)
            if extents and sum(extents[-1]) == offset:
                extents[-1][1] += length
            else:
                extents.append([offset, length])
            start += length
        return extents

    def finish(self) -> dict[str, object]:
        """Gives back the pages that it did not need, and returns its fields of a `step` record."""
        needed = -(-self.size // self._file.page_bytes)
        self._file.release(self.pages[needed:])
        del self.pages[needed:]
        return {"extents": self._extents(0, self.size), "digest": self._digest.hexdigest()}
