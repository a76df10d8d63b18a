"""Creates a recording's folder and files. They hold users' prompts, so only their owner may read
them."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

SCHEMA = 4
HEADER = "run.json"


def earlier_run(folder: Path) -> FileExistsError:
    return FileExistsError(
        f"{folder}: holds an earlier run, which is never overwritten; choose another folder"
    )


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def create_private(path: Path) -> BinaryIO:
    make_private(path.parent)
    try:
        return open(path, "xb", 0, opener=lambda name, flags: os.open(name, flags, 0o600))
    except FileExistsError:
        raise earlier_run(path.parent) from None


def write_at(file: BinaryIO, data: Any, offset: int) -> None:
    while len(data):
        count = os.pwrite(file.fileno(), data, offset)
        data, offset = data[count:], offset + count


def header(world: int, **more: object) -> bytes:
    run = {"schema": SCHEMA, "id": "tap", "version": "tpgate-tap", "world": world, "arguments": []}
    return json.dumps(run | more).encode()


def write_header(folder: Path, world: int, weights_replaced: bool) -> None:
    with create_private(folder / HEADER) as file:
        write_at(file, header(world, weights_replaced=weights_replaced), 0)


def is_unrecorded(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return "unrecorded" in json.loads((folder / HEADER).read_bytes())
    return False


def write_unrecorded(folder: Path, why: str) -> None:
    """Leaves only the reason why the engine is not recorded. Any number of its processes may."""
    make_private(folder)
    if (folder / HEADER).exists() and not is_unrecorded(folder):
        raise earlier_run(folder)
    descriptor, draft = tempfile.mkstemp(dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(header(1, unrecorded=why))
        os.replace(draft, folder / HEADER)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
