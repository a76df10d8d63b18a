"""Keeps track of which of the engine's rows each slot of vLLM's KV cache holds."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .request import Segment

UNSEEN = -1
# vLLM gives a request this block where a sliding window has no use for the positions.
NULL_BLOCK = 0
# A request's blocks in each of the groups that attention's layers are divided into.
Blocks = list[list[int]]
# The rows behind a cached prefix, and the layers that have other rows there, each with those.
Prefix = tuple[list[int], list[tuple[list[int], list[int]]]]
LAYER = re.compile(r"\blayers\.(\d+)\.")


def slides(spec: Any) -> bool:
    return "SlidingWindow" in type(spec).__name__


def attention_groups(plan: Any) -> list[int]:
    """The groups of a KV cache that attention has. Those without a sliding window come first."""
    specs = [group.kv_cache_spec for group in plan.kv_cache_groups]
    own = [at for at, spec in enumerate(specs) if "Mamba" not in type(spec).__name__]
    return sorted(own, key=lambda at: slides(specs[at]))


def blocks_of(block_ids: Any, groups: list[int]) -> Blocks:
    return [list(block_ids[at]) if block_ids else [] for at in groups]


def joined(earlier: Blocks, more: Blocks) -> Blocks:
    return [a + b for a, b in zip(earlier, more, strict=True)]


def extended(digest: int, token: int) -> int:
    return hash((digest, token))


class Slots:
    """With `has_connector`, blocks may also be filled from elsewhere, where the tap cannot see it.
    A slot then has a digest of its sequence too, which shows whether the block still holds it."""

    def __init__(self, plan: Any, groups: list[int], block_size: int, has_connector: bool) -> None:
        self._block_size = block_size
        own = [plan.kv_cache_groups[at] for at in groups if plan.kv_cache_groups]
        self._layers = [
            [int(at) for name in it.layer_names for at in LAYER.findall(name)] for it in own
        ]
        # If every layer slides, a hit has no blocks for its first positions. Each block then has
        # the rows of the block that was before it, and what that one had of these.
        self._all_slide = bool(own) and slides(own[0].kv_cache_spec)
        self._earlier: dict[int, Any] = {}
        self._rows = np.full((plan.num_blocks, block_size), UNSEEN, np.int64)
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
        self._earlier[target] = self._earlier.get(source)

    def forget(self, blocks: Blocks) -> None:
        for own in blocks:
            self._rows[own] = UNSEEN

    def store(self, blocks: Blocks, segment: Segment) -> None:
        for own in blocks:
            self._store(own, segment)
        if self._all_slide:
            first, end = (
                -(-it // self._block_size)
                for it in (segment.start, segment.start + len(segment.tokens))
            )
            for at in range(max(first, 1), min(end, len(blocks[0]))):
                before = blocks[0][at - 1]
                self._earlier[blocks[0][at]] = (
                    self._rows[before].tolist(),
                    self._earlier.get(before) if at > 1 else None,
                )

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

    def prefix(self, blocks: Blocks, length: int, prompt: list[int]) -> Prefix:
        """The rows behind the first positions, and the layers that have others. There are none
        unless the tap has seen them all."""
        rows = self._rows_of(blocks[0], length, prompt)
        others = []
        for layers, own in zip(self._layers[1:], blocks[1:], strict=True):
            places = self._places(own, 0, length)
            if len(places[0]) != len(rows):
                return [], []
            found = np.where(places[0] == NULL_BLOCK, rows, self._rows[places]).tolist()
            if UNSEEN in found:
                return [], []
            others += [(layers, found)] * (found != rows)
        return rows, others

    def _rows_of(self, blocks: list[int], length: int, prompt: list[int]) -> list[int]:
        first = next((at for at, it in enumerate(blocks) if it != NULL_BLOCK), 0)
        places, rows = self._places(blocks, first * self._block_size, length), list[int]()
        before = self._earlier.get(blocks[first]) if first else None
        while before is not None:
            rows[:0], before = before
        rows += self._rows[places].tolist()
        if self._digests is not None:
            expected = digests(0, prompt[:length])[first * self._block_size :]
            if self._digests[places][: len(expected)].tolist() != expected:
                return []
        return rows if len(rows) == length and UNSEEN not in rows else []


def digests(digest: int, tokens: list[int]) -> list[int]:
    return [digest := extended(digest, token) for token in tokens]
