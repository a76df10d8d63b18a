"""Chooses the requests of a compiled engine that are recorded, and the recording that each goes to.

This runs on the engine's thread. It reads only the scheduler's output, so that it never waits for
the GPU, and so that all ranks choose alike.
"""

import time
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from .budget import Limits
from .vllm_blocks import NULL_BLOCK, Blocks, blocks_of, joined
from .vllm_requests import Engine, has_asked

# A recording takes no more requests once it has this share of the budget.
PART_SHARE = 1 / 16
# Requests are admitted while the open recordings have less than this share.
OPEN_SHARE = 1 / 2
# An upper bound on what a rank's journal has for a request, and for each token of its prompt.
REQUEST_BYTES, PROMPT_TOKEN_BYTES = 2048, 64


@dataclass(frozen=True)
class Sizes:
    """Upper bounds on the bytes that all ranks write, for a recording and for a token."""

    recording: int
    token: int
    world: int
    # The most tokens of a cached prefix that can be copied.
    longest_prefix: int


@dataclass(eq=False)
class Part:
    number: int
    size: int
    tokens: int = 0
    running: int = 0
    has_asked: bool = False
    # Why this rank records no more of it. Either thread may set that, and no choice depends on it.
    lost: str | None = None


@dataclass(eq=False)
class Followed:
    data: Any
    part: Part
    adapter: dict[str, object] | None
    arrived: float = field(default_factory=time.time)
    blocks: Blocks = field(default_factory=list)
    # An upper bound on the positions in its blocks. It is 0 while the request is preempted.
    length: int = 0
    is_cut: bool = False


@dataclass
class Hit:
    """Of the `length` tokens that came from the cache, the recording has the first `recorded`."""

    recorded: int
    length: int
    # Whether a sliding window had let go of some blocks of the rest.
    has_gaps: bool


@dataclass
class Changes:
    """What one output of the scheduler means for the recordings, in the order of these fields."""

    finished: list[Followed] = field(default_factory=list)
    closed: list[Part] = field(default_factory=list)
    opened: list[Part] = field(default_factory=list)
    admitted: list[Followed] = field(default_factory=list)
    # The requests whose rows are to be copied, each with its cache hit if it has one now.
    scheduled: dict[str, tuple[Followed, Hit | None]] = field(default_factory=dict)


class Admission:
    """`groups` are the KV cache groups of the attention layers. With `has_connector`, a block may
    be filled where the tap cannot see it, so every cached prefix is copied."""

    def __init__(
        self,
        engine: Engine,
        limits: Limits,
        sizes: Sizes,
        first: int,
        groups: list[int],
        block: int,
        has_connector: bool,
    ) -> None:
        self._limits, self._sizes, self._groups, self._block = limits, sizes, groups, block
        self._engine, self._has_connector = engine, has_connector
        self.open = [Part(first, sizes.recording)]
        self.requests = 0
        # Each request that the engine has, or None if it is not followed.
        self._live: dict[str, Followed | None] = {}
        # The recording that has each block's rows.
        self._filled: dict[int, Part] = {}

    def share(self, parts: list[Part], more_tokens: int = 0) -> float:
        tokens, size = sum(it.tokens for it in parts), sum(it.size for it in parts)
        return self._limits.share(tokens + more_tokens, size + more_tokens * self._sizes.token)

    def running(self) -> list[Followed]:
        return [it for it in self._live.values() if it is not None]

    def schedule(self, output: Any) -> Changes:
        changes, cached = Changes(), output.scheduled_cached_reqs
        for followed in filter(None, map(self._live.get, output.preempted_req_ids or ())):
            followed.length = 0
        for request_id in output.finished_req_ids:
            self._finish(request_id, changes)
        rows = zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True)
        for request_id, blocks, computed in rows:
            is_fresh = request_id in cached.resumed_req_ids
            self._step(output, request_id, blocks, computed, is_fresh, changes)
        for new in output.scheduled_new_reqs:
            # The V2 runner is sent a preempted request as a new one.
            known = self._live.get(new.req_id)
            if known is not None and known.data.prompt_token_ids != new.prompt_token_ids:
                self._finish(new.req_id, changes)
            if new.req_id not in self._live:
                self._live[new.req_id] = self._admit(new, changes)
            self._step(output, new.req_id, new.block_ids, new.num_computed_tokens, True, changes)
        self._close_idle(changes)
        return changes

    def _finish(self, request_id: str, changes: Changes) -> None:
        if followed := self._live.pop(request_id, None):
            followed.part.running -= 1
            changes.finished.append(followed)

    def _close_idle(self, changes: Changes) -> None:
        idle = [part for part in self.open[:-1] if not part.running]
        changes.closed += idle
        self.open = [part for part in self.open if part not in idle]

    def _admit(self, data: Any, changes: Changes) -> Followed | None:
        self.requests += 1
        prompt, is_asked, sizes = len(data.prompt_token_ids or ()), has_asked(data), self._sizes
        is_full = self.share(self.open[-1:]) >= PART_SHARE and self.open[-1].tokens > 0
        newest = Part(self.open[-1].number + 1, sizes.recording) if is_full else self.open[-1]
        others = [part for part in self.open if part.running and part is not newest]
        is_alone = not (others or newest.running)
        if self.share([*others, newest], prompt) > (1 if is_asked or is_alone else OPEN_SHARE):
            return None
        if is_full:
            self.open.append(newest)
            changes.opened.append(newest)
            self._close_idle(changes)
        newest.running, newest.has_asked = newest.running + 1, newest.has_asked or is_asked
        newest.size += sizes.world * (REQUEST_BYTES + PROMPT_TOKEN_BYTES * prompt)
        is_cut = self._engine.why_unfollowed(data) is not None
        changes.admitted.append(
            Followed(data, newest, self._engine.adapters.of(data), is_cut=is_cut)
        )
        return changes.admitted[-1]

    def _recorded_blocks(self, part: Part, blocks: Blocks, shared: int) -> int:
        """For how many of a hit's first blocks a recording has the rows, in every group."""
        known = 0
        for at in range(shared):
            held = [it[at] for it in blocks if it[at] != NULL_BLOCK]
            if any(self._filled.get(it) is not part for it in held):
                break
            # Where every group has the null block, a later block leads to the rows.
            known = at + 1 if held else known
        return known

    def _step(
        self, output: Any, name: str, groups: Any, computed: int, is_fresh: bool, changes: Changes
    ) -> None:
        """A request is `is_fresh` in its first step, and in its first after a preemption."""
        followed, blocks = self._live.get(name), blocks_of(groups, self._groups)
        shared = computed // self._block if is_fresh else 0
        if followed is None or followed.is_cut:
            for block in chain.from_iterable(it[shared:] for it in blocks):
                self._filled.pop(block, None)
            return
        part, count, hit = followed.part, output.num_scheduled_tokens[name], None
        if is_fresh and computed:
            known = 0 if self._has_connector else self._recorded_blocks(part, blocks, shared)
            hit = Hit(known * self._block, computed, any(NULL_BLOCK in it[known:] for it in blocks))
        loaded = hit.length - hit.recorded if hit else 0
        followed.blocks = blocks if is_fresh else joined(followed.blocks, blocks)
        is_too_long = (
            self.share(self.open, count + loaded) > 1 or loaded > self._sizes.longest_prefix
        )
        # Rows that a sliding window has let go of cannot be copied.
        has_gap = (
            hit and loaded and any(NULL_BLOCK in it[hit.recorded // self._block :] for it in blocks)
        )
        if (
            is_too_long
            or has_gap
            or self._engine.adapters.has_changed(followed.data, followed.adapter)
        ):
            followed.is_cut = True
            for block in chain(*followed.blocks):
                self._filled.pop(block, None)
            return
        self._filled |= dict.fromkeys(chain(*blocks), part)
        part.tokens += count + loaded
        part.size += (count + loaded) * self._sizes.token + bool(loaded) * self._sizes.recording
        followed.length = computed + count
        changes.scheduled[name] = followed, hit
