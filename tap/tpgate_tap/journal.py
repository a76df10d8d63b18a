"""Writes one rank's journal, and writes it anew once enough of it is about dropped requests."""

import json
import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_intdigest

from .folder import create_private, write_at
from .request import Request

Records = dict[str, object]
# These records apply to the steps after them, until the next of their kind.
SETTINGS = ("model", "layout")
# An ending has this much room to grow, so that it can still be written once the disk is full.
SPARE_BYTES = 128
COMPACT = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class Line(NamedTuple):
    kind: str
    text: bytes
    request: Request | None = None


def line(kind: str, value: object, request: Request | None = None) -> Line:
    return Line(kind, COMPACT.encode({kind: value}).encode(), request)


def sealed_with(seal: int, lines: list[Line]) -> int:
    for each in lines:
        seal = xxh3_64_intdigest(struct.pack("<QQ", seal, xxh3_64_intdigest(each.text)))
    return seal


def joined(lines: list[Line]) -> bytes:
    return b"".join(each.text + b"\n" for each in lines)


class Written(NamedTuple):
    """The records so far. One assignment changes it all, so a signal's handler finds it consistent
    wherever it interrupts."""

    file: BinaryIO
    length: int
    seal: int


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_name(f".{path.name}")
        self._written = Written(create_private(path), 0, 0)
        self._is_draft = False
        self._lines: list[Line] = []
        self._bytes_of: dict[Request | None, int] = {}
        self._dropped_bytes = 0

    def size(self) -> int:
        return self._written.length

    def write(self, lines: list[Line], ending: Records | None = None) -> None:
        """Appends records. `ending` and a seal follow them, until the next write replaces both."""
        self._written = append(self._written, lines, ending)
        self._lines += lines
        for each in lines:
            self._bytes_of[each.request] = self._bytes_of.get(each.request, 0) + len(each.text) + 1

    def drop(self, requests: list[Request], ending: Records | None) -> None:
        """Takes out requests that are no longer held, so that their pages can be used again."""
        self.write([line("dropped", it.name, it) for it in requests], ending)
        self._dropped_bytes += sum(self._bytes_of.pop(it) for it in requests)
        if 5 * self._dropped_bytes > self.size():
            self._rewrite(ending)

    def _rewrite(self, ending: Records | None) -> None:
        kept, waiting = list[Line](), dict[str, Line]()
        for each in self._lines:
            if each.kind in SETTINGS:
                waiting[each.kind] = each
            elif each.request is None or each.request.is_held:
                if each.kind == "step":
                    kept += waiting.values()
                    waiting.clear()
                kept.append(each)
        kept += waiting.values()
        written = append(Written(create_private(self._draft), 0, 0), kept, ending)
        old, self._written, self._is_draft = self._written.file, written, True
        self._lines, self._dropped_bytes = kept, 0
        self._publish()
        old.close()

    def _publish(self) -> None:
        if self._is_draft and self._draft.exists():
            os.replace(self._draft, self._path)
        self._is_draft = False

    def close(self, ending: Records) -> None:
        self.write([], ending)
        self._publish()
        self._written.file.close()


def append(to: Written, lines: list[Line], ending: Records | None) -> Written:
    text, seal = joined(lines), sealed_with(to.seal, lines)
    written = Written(to.file, to.length + len(text), seal)
    if ending is not None:
        last = [line(kind, value) for kind, value in ending.items()]
        text += joined([*last, line("sealed", f"{sealed_with(seal, last):016x}")])
    # Spaces cover what is left of a longer ending, so that one write does it all.
    earlier = os.fstat(to.file.fileno()).st_size - to.length
    length = max(earlier, len(text) + (SPARE_BYTES if lines and ending else 0))
    write_at(to.file, text[:-1].ljust(length - 1) + b"\n" if text else b"", to.length)
    return written
