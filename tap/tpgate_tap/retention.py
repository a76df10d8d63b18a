"""Keeps a folder of several recordings within one budget, by deleting whole recordings.

The first recording is in the folder itself, and the later ones in `part-1`, `part-2` and so on. An
engine adds one each time that it starts, and a compiled engine adds more as it runs. Those that
stay are spread over all of that time. Every rank makes the same choices by itself.
"""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from .budget import Limits
from .folder import HEADER, is_unrecorded, make_private

# `tpgate audit --follow` lists the requests that failed in this file, beside their journals.
KEEP = "keep"
# A rank that could not create its files leaves this one, and the audit then skips the recording.
DROPPED = "dropped"
PART = re.compile(r"part-(\d+)")


def path_of(folder: Path, number: int) -> Path:
    return folder / f"part-{number}" if number else folder


def own_files(recording: Path) -> list[Path]:
    """Another rank may delete the recording meanwhile, for which `Path.glob` would raise."""
    names = (name for it in ("rank-*", ".rank-*") for name in glob(it, root_dir=recording))
    return [recording / name for name in names]


def numbers_in(folder: Path) -> list[int]:
    names = (PART.fullmatch(path.name) for path in folder.glob("part-*"))
    has_first = (folder / HEADER).exists() or own_files(folder)
    return sorted([0] * bool(has_first) + [int(name[1]) for name in names if name])


def next_number(folder: Path) -> int:
    return max(numbers_in(folder), default=-1) + 1


def place_for_reason(folder: Path) -> Path:
    """Where an engine says why it is not recorded. All its processes come to the same place."""
    make_private(folder)
    number = next_number(folder)
    latest = path_of(folder, max(0, number - 1))
    return latest if is_unrecorded(latest) else path_of(folder, number)


def kept_requests(recording: Path) -> set[str]:
    with suppress(OSError, ValueError):
        return set(map(json.loads, (recording / KEEP).read_text().splitlines()))
    return set()


def share_on_disk(recording: Path, limits: Limits, world: int) -> float:
    """This host may have the files of only some ranks."""
    journals = sorted(recording.glob("rank-*.jsonl"))
    size = sum(path.stat().st_size for path in own_files(recording))
    if not journals:
        return limits.share(0, size)
    tokens = sum(map(int, re.findall(rb'"rows":(\d+)', journals[0].read_bytes())))
    return min(1.0, limits.share(tokens, size * max(world, len(journals)) // len(journals)))


@dataclass
class Closed:
    number: int
    share: float
    # Whether a request in it asked to be recorded.
    has_asked: bool = False


class Retention:
    """It takes over the recordings that are numbered below `first`."""

    def __init__(self, folder: Path, limits: Limits, world: int, first: int) -> None:
        make_private(folder)
        earlier = [number for number in numbers_in(folder) if number < first]
        self.folder = folder
        self._closed = [
            Closed(it, share_on_disk(path_of(folder, it), limits, world)) for it in earlier
        ]

    def add(self, closed: Closed) -> None:
        self._closed = sorted([*self._closed, closed], key=lambda it: it.number)

    def make_room(self, share: float) -> None:
        """Leaves this much of the budget to the recordings that are still open."""
        while self._closed and share + sum(it.share for it in self._closed) > 1:
            at = min(range(len(self._closed)), key=self._loss)
            self._delete(self._closed.pop(at).number)

    def _loss(self, at: int) -> tuple[bool, bool, bool, bool, int]:
        """What is lost with a recording. The last is the gap that it would leave."""
        closed, last = self._closed, len(self._closed) - 1
        has_failed = (path_of(self.folder, closed[at].number) / KEEP).exists()
        gap = closed[min(at + 1, last)].number - closed[max(at - 1, 0)].number
        return has_failed, at == last, closed[at].has_asked, at == 0, gap

    def _delete(self, number: int) -> None:
        """The header goes first, since an audit takes its absence to mean that all is gone."""
        recording = path_of(self.folder, number)
        for path in [*(recording / it for it in (HEADER, KEEP, DROPPED)), *own_files(recording)]:
            with suppress(FileNotFoundError):
                path.unlink()
        if number:
            shutil.rmtree(recording, ignore_errors=True)
