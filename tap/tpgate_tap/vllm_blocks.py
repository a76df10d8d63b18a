"""Keeps track of which of the engine's rows each slot of vLLM's KV cache holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .request import Segment

UNSEEN = -1
# vLLM gives a request this block where a sliding window has no use for the positions.
NULL_BLOCK = 0
# A request's blocks in each of the groups that attention's layers are divided into.
Blocks = list[list[int]]


def attention_groups(plan: Any) -> list[int]:
    """The groups of a KV cache that attention has. Those without a sliding window come first."""
    specs = [group.kv_cache_spec for group in plan.kv_cache_groups]
    own = [at for at, spec in enumerate(specs) if "Mamba" not in type(spec).__name__]
    return sorted(own, key=lambda at: "SlidingWindow" in type(specs[at]).__name__)


def blocks_of(block_ids: Any, groups: list[int]) -> Blocks:
    return [list(block_ids[at]) if block_ids else [] for at in groups]


def joined(earlier: Blocks, more: Blocks) -> Blocks:
    return [a + b for a, b in zip(earlier, more, strict=True)]


def extended(digest: int, token: int) -> int:
    return hash((digest, token))


class Slots:
    """With `has_connector`, blocks may also be filled from elsewhere, where the tap cannot see it.
    A slot then has a digest of its sequence too, which shows whether the block still holds it."""

    def __init__(self, blocks: int, block_size: int, has_connector: bool) -> None:
        self._block_size = block_size
        self._rows = np.full((blocks, block_size), UNSEEN, np.int64)
        self._digests = np.zeros_like(self._rows) if has_connector else None

    def _places(self, blocks: list[int], start: int, end: int) -> tuple[NDArray[np.int64], ...]:
        end = min(end, len(blocks) * self._block_size)
        first = start // self._block_size
        index, offsets = np.divmod(np.arange(start, end), self._block_size)
        own = np.array(blocks[first : -(-end // self._block_size)], np.int64)
        return own[index - first], offsets

    def copy(self, source: int, target: int) -> None:
        for table in (self._rows, self._digests):
            if table is not None:
                table[target] = table[source]

    def forget(self, blocks: Blocks) -> None:
        for own in blocks:
            self._rows[own] = UNSEEN

    def store(self, blocks: Blocks, segment: Segment) -> None:
        for own in blocks:
            self._store(own, segment)

    def _store(self, blocks: list[int], segment: Segment) -> None:
        start, (index, offset) = segment.start, divmod(segment.start, self._block_size)
        # Most segments are one token of decode, for which arrays would cost far more than this.
        if len(segment.tokens) == 1 and self._digests is None and index < len(blocks):
            self._rows[blocks[index], offset] = segment.first_row
            return
        places = self._places(blocks, start, start + len(segment.tokens))
        count = len(places[0])
        self._rows[places] = np.arange(count) + segment.first_row
        if self._digests is not None and count:
            before = self._digests[self._places(blocks, start - 1, start)][0] if start else 0
            self._digests[places] = digests(int(before), segment.tokens[:count])

    def rows(self, blocks: Blocks, length: int, prompt: list[int]) -> list[int]:
        """The rows behind the first positions, or none unless the tap has seen them all. They must
        be the same in every group that has blocks for them."""
        places = self._places(blocks[0], 0, length)
        first = np.where(places[0] == NULL_BLOCK, UNSEEN, self._rows[places])
        for other in (self._places(it, 0, length) for it in blocks[1:]):
            is_alike = (
                len(other[0]) == len(first)
                and ((self._rows[other] == first) | (other[0] == NULL_BLOCK)).all()
            )
            if not is_alike:
                return []
        rows: list[int] = first.tolist()
        if self._digests is not None:
            expected = digests(0, prompt[:length])
            if self._digests[places][: len(expected)].tolist() != expected:
                return []
        return rows if len(rows) == length and UNSEEN not in rows else []


def digests(digest: int, tokens: list[int]) -> list[int]:
    return [digest := extended(digest, token) for token in tokens]
