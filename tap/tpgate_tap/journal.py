"""Writes one rank's two files in a run folder: the journal, and the tensors that it points to.

They hold users' prompts, so only their owner may read them.
"""

import json
import os
import struct
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_intdigest

SCHEMA = 3
Records = dict[str, object]


def earlier_run(folder: Path) -> FileExistsError:
    return FileExistsError(
        f"{folder}: holds an earlier run, which is never overwritten; choose another folder"
    )


def create_private(path: Path) -> BinaryIO:
    try:
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
    except FileExistsError:
        raise earlier_run(path.parent) from None


def extended(text: bytes, seal: int, kind: str, value: object) -> tuple[bytes, int]:
    """Adds a record to some lines, and to their seal."""
    line = json.dumps({kind: value}, separators=(",", ":")).encode()
    return text + line + b"\n", xxh3_64_intdigest(struct.pack("<QQ", seal, xxh3_64_intdigest(line)))


class Journal:
    def __init__(self, folder: Path, rank: int, world: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if rank == 0:
            with create_private(folder / "run.json") as header:
                run = {"id": "tap", "version": "tpgate-tap", "world": world, "arguments": []}
                header.write(json.dumps({"schema": SCHEMA, **run}).encode())
        self._lines = create_private(folder / f"rank-{rank}.jsonl")
        self.tensors = create_private(folder / f"rank-{rank}.bin")
        # The length and the seal of the records so far. One assignment changes both, so a signal's
        # handler finds them consistent wherever it interrupts.
        self._written = (0, 0)
        self._length = 0

    def size(self) -> int:
        return self._written[0] + self.tensors.tell()

    def write(self, records: Records, ending: Records | None = None) -> None:
        """Appends records. `ending` and a seal follow them, until the next write replaces both."""
        (offset, seal), text = self._written, b""
        for kind, value in records.items():
            text, seal = extended(text, seal, kind, value)
        written = (offset + len(text), seal)
        if ending is not None:
            for kind, value in ending.items():
                text, seal = extended(text, seal, kind, value)
            text, _ = extended(text, seal, "sealed", f"{seal:016x}")
        # Spaces cover what is left of a longer ending, so that one write does it all.
        text = text[:-1].ljust(self._length - offset - 1) + b"\n"
        self._length = offset + len(text)
        # A record may point to tensors, so they must reach the file before it does.
        self.tensors.flush()
        self._lines.seek(offset)
        self._lines.write(text)
        self._lines.flush()
        self._written = written

    def close(self) -> None:
        self._lines.close()
        self.tensors.close()
