"""Writes one rank's journal in a run folder, and ends it with a checksum (the seal)."""

import json
import struct
from pathlib import Path

from xxhash import xxh3_64_intdigest

SCHEMA = 1


class Journal:
    def __init__(self, folder: Path, rank: int, world: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._seal = 0
        try:
            if rank == 0:
                with (folder / "run.json").open("x") as header:
                    run = {"id": "tap", "version": "tpgate-tap", "world": world, "arguments": []}
                    json.dump({"schema": SCHEMA, **run}, header)
            self._file = (folder / f"rank-{rank}.jsonl").open("xb")
        except FileExistsError:
            raise FileExistsError(
                f"{folder}: holds an earlier run, which is never overwritten; choose another folder"
            ) from None

    def write(self, kind: str, value: object) -> None:
        line = json.dumps({kind: value}, separators=(",", ":")).encode()
        self._seal = xxh3_64_intdigest(struct.pack("<QQ", self._seal, xxh3_64_intdigest(line)))
        self._file.write(line + b"\n")
        self._file.flush()

    def close(self) -> None:
        self.write("sealed", f"{self._seal:016x}")
        self._file.close()
