"""Reads a decoder's arguments: which rows of the batch are tokens, and at which positions."""

import inspect
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .shard import local

POSITIONS = ("position_ids", "cache_position", "positions", "input_pos", "start_pos")
CACHES = ("cache", "past_key_values", "kv_cache", "kv_caches", "caches")


@dataclass
class Part:
    """Tokens that are next to each other in one row of the batch, with padding left out."""

    batch_row: int
    # Where each token is in the flattened batch.
    rows: list[int]
    tokens: list[int]
    # None if the decoder tracks positions itself.
    positions: list[int] | None

    @property
    def start(self) -> int | None:
        return self.positions[0] if self.positions else None

    def split(self, edges: list[int]) -> list["Part"]:
        spans = [slice(*pair) for pair in pairwise([0, *edges, len(self.rows)])]
        return [
            Part(self.batch_row, self.rows[at], self.tokens[at], (self.positions or [])[at] or None)
            for at in spans
        ]


class Call:
    """The arguments of one forward pass. It is empty if the decoder itself was not called."""

    def __init__(self, decoder: Module | None = None, args: Any = (), kwargs: Any = None) -> None:
        known = inspect.signature(decoder.forward).parameters if decoder is not None else {}
        given = {**dict(zip(known, args, strict=False)), **(kwargs or {})}

        def first_of(names: tuple[str, ...]) -> Any:
            return next((given[name] for name in names if given.get(name) is not None), None)

        self.cache, self.embeds = first_of(CACHES), given.get("inputs_embeds")
        self.ids = given.get("input_ids", next(iter(given.values()), None))
        if not isinstance(self.ids, Tensor) or self.ids.is_floating_point():
            self.ids = None
        self.mask, self._positions = given.get("attention_mask"), first_of(POSITIONS)
        if not (isinstance(self.mask, Tensor) and self.mask.dim() == 2):
            self.mask = None
        # How many columns of the batch the cache holds already, where that can be told.
        self.past: int | None = None
        if hasattr(self.cache, "get_seq_length"):
            self.past = int(self.cache.get_seq_length())
        elif self.cache is None and self._positions is None:
            self.past = 0 if any(name in known for name in (*CACHES, *POSITIONS)) else None

    def parts(self, ids: Tensor, previous_count: int) -> list[Part]:
        ids = local(ids)
        # One column is a step of decoding for a batch, unless nothing else suggests a batch.
        one_column = ids.dim() == 2 and ids.shape[1] == 1 and len(ids) != previous_count
        if ids.dim() < 2 or (one_column and self.mask is None and self.cache is None):
            ids = ids.reshape(1, -1)
        count, width = len(ids), ids.shape[1]
        positions, masks = self._positions_of(count, width), self._masks(count, width)
        parts = []
        for row, tokens in enumerate(ids.tolist()):
            before, own = masks[row][:-width], masks[row][-width:]
            columns = [column for column in range(width) if own[column]]
            at = [positions[row][column] for column in columns] if positions else None
            # The cache says where a sequence stands, so wrong position ids show as a fault.
            if self.past is not None and (self.past > 0 or at is None or 0 not in at[1:]):
                start = sum(before) if before else self.past
                at = list(range(start, start + len(columns)))
            if columns:
                rows = [row * width + column for column in columns]
                parts.append(Part(row, rows, [tokens[column] for column in columns], at))
        return parts

    def _masks(self, count: int, width: int) -> list[list[bool]]:
        mask = self.mask
        if mask is None or len(mask) != count:
            return [[True] * width] * count
        total = max(width, mask.shape[1]) if self.past is None else self.past + width
        rows: list[list[bool]] = mask[:, :total].bool().tolist()
        return [row + [True] * (total - len(row)) for row in rows]

    def _positions_of(self, count: int, width: int) -> list[list[int]] | None:
        if self._positions is None:
            return None
        given = local(torch.as_tensor(self._positions)).cpu()
        # Multimodal rope has a position along each of several axes, which are equal for text.
        given = given[0] if given.dim() == 3 else given
        if given.numel() == count * width:
            given = given.reshape(count, width)
        elif given.numel() == width:
            given = given.reshape(1, width)
        elif given.numel() in (1, count):
            given = given.reshape(-1, 1) + torch.arange(width, device="cpu")
        else:
            return None
        positions: list[list[int]] = given.expand(count, width).tolist()
        return positions


def logit_rows(parts: list[Part], size: int, count: int) -> dict[int, int]:
    """Maps rows of the batch to their place among `count` rows of logits.

    The batch has `size` rows, padding included. An LM head is given all of them, the last few of
    each row of the batch, or the last of each packed sequence.
    """
    batch_rows = parts[-1].batch_row + 1
    if count != size and count == len(parts) > batch_rows:
        return {part.rows[-1]: place for place, part in enumerate(parts)}
    if count % batch_rows == 0 and size % batch_rows == 0 and count <= size:
        width, kept = size // batch_rows, count // batch_rows
        last = (row for row in range(size) if row % width >= width - kept)
        return {row: place for place, row in enumerate(last)}
    return {}
