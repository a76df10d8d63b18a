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


def earlier_run(folder: Path) -> FileExistsError:
    return FileExistsError(
        f"{folder}: holds an earlier run, which is never overwritten; choose another folder"
    )


def create_private(path: Path) -> BinaryIO:
    try:
        return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600))
    except FileExistsError:
        raise earlier_run(path.parent) from None


class Journal:
    def __init__(self, folder: Path, rank: int, world: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if rank == 0:
            with create_private(folder / "run.json") as header:
                run = {"id": "tap", "version": "tpgate-tap", "world": world, "arguments": []}
                header.write(json.dumps({"schema": SCHEMA, **run}).encode())
        self._lines = create_private(folder / f"rank-{rank}.jsonl")
        self.tensors = create_private(folder / f"rank-{rank}.bin")

    def size(self) -> int:
        return self._lines.tell() + self.tensors.tell()

    def write(self, kind: str, value: object) -> None:
        # A line may point to tensors, so they must reach the file before it does.
        self.tensors.flush()
        self._lines.write(json.dumps({kind: value}, separators=(",", ":")).encode() + b"\n")
        self._lines.flush()

    def close(self) -> None:
        """Ends the journal with its seal.

        The seal is computed from the file, since a signal can interrupt any write.
        """
        with self._lines, self.tensors:
            self._lines.seek(0)
            seal = 0
            for line in self._lines:
                seal = xxh3_64_intdigest(struct.pack("<QQ", seal, xxh3_64_intdigest(line.strip())))
            self.write("sealed", f"{seal:016x}")
