"""Works out which request each token of a forward pass belongs to, for `Tap`."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

from .calls import Call, Part
from .recorder import Recorder
from .step import Segment

# A cache of transformers gets this attribute, which says whose rows it holds. A copy of the cache
# has it too, and that is how a reused prefix is traced to the request that computed it.
TAG = "_tpgate_tap"
# It stands for a row or a token that the tap did not see.
UNSEEN = -1
# Without its prompt, a request that drops a whole step is speculating only if the step is short.
MAX_DRAFTS = 8
ADVICE = "name the requests with tap.begin() or tap.batch()"


@dataclass(eq=False)
class Sequence:
    name: str
    prompt: list[int] | None
    greedy: bool
    # Its place among all the requests.
    index: int
    # For each position so far, its token and the recorded row that computed it.
    tokens: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    # Where its latest segment began, or None before the second segment.
    last_start: int | None = None
    # Where its first segment ended.
    first_end: int = 0

    def may_go_on_from(self, start: int, count: int) -> bool:
        """Going back is speculation if only drafts are dropped, and otherwise another request."""
        if start >= len(self.rows):
            return start == len(self.rows)
        if self.prompt is not None:
            return start >= len(self.prompt)
        if self.last_start is not None and start > self.last_start:
            return True
        return start >= self.first_end and max(len(self.rows) - start, count) <= MAX_DRAFTS


class Sequences:
    def __init__(self, recorder: Recorder, case: str) -> None:
        self._recorder, self._id = recorder, uuid.uuid4().hex
        self.case, self.fresh = case, True
        # The prompt of each request that the user announced, and whether it is greedy.
        self.announced: dict[str, tuple[list[int] | None, bool]] = {}
        # The names and the token counts that the user gave for the next call.
        self.next_batch: tuple[list[str], list[int] | None] | None = None
        # The requests of the `generate` call that is running, by their row of the batch.
        self.generating: list[Sequence] | None = None
        self.previous: list[Sequence] = []
        self._all: list[Sequence] = []
        self._by_name: dict[str, Sequence] = {}
        self._by_cache: dict[int, list[Sequence]] = {}

    def create(self, name: str, prompt: list[int] | None = None, greedy: bool = False) -> Sequence:
        announced = self.announced.pop(name, (None, False))
        if prompt is None:
            prompt, greedy = announced
        unique = self._recorder.request(name, prompt, greedy)
        sequence = Sequence(unique, prompt, greedy, len(self._all))
        self._by_name[name] = sequence
        self._all.append(sequence)
        return sequence

    def follow(self, call: Call, parts: list[Part]) -> tuple[list[Segment], list[Part]]:
        """Returns the segments of a call, each with the part of the batch that it is."""
        previous = self._by_cache.get(id(call.cache), self.previous)
        names, counts = self.next_batch or (None, None)
        if counts is not None and len(parts) == 1 and sum(counts) == len(parts[0].rows):
            parts = parts[0].split(list(accumulate(counts))[:-1])
        else:
            parts = [piece for part in parts for piece in unpack(part, previous, len(parts) == 1)]
        if names is not None and len(names) != len(parts):
            raise ValueError(f"tap.batch() named {len(names)} requests, and {len(parts)} were fed")

        segments, owners, row = [], list[Sequence](), self._recorder.rows_recorded
        for index, part in enumerate(parts):
            in_cache = self._tagged(call, part.batch_row)
            if names is not None:
                known = None if names[index] in self.announced else self._by_name.get(names[index])
                sequence = known or self.create(names[index])
            elif self.generating is not None and part.batch_row < len(self.generating):
                sequence = self.generating[part.batch_row]
            else:
                same_place = previous[index] if len(previous) == len(parts) else None
                found = self._continued(call, part, same_place, previous)
                sequence = found if found and found not in owners else self.create(self.case)
                if in_cache is None and same_place and len(parts) == 1 and not sequence.prompt:
                    in_cache = self._unless_ambiguous(same_place, part)
            segments.append(self._extend(sequence, part, row, in_cache))
            owners.append(sequence)
            row += len(part.rows)

        self.previous, self.fresh, self.next_batch = owners, False, None
        if call.cache is not None:
            self._by_cache[id(call.cache)] = owners
        return segments, parts

    def _continued(
        self, call: Call, part: Part, same_place: Sequence | None, previous: list[Sequence]
    ) -> Sequence | None:
        start = part.start
        if self.fresh or start == 0:
            return None
        if start is None:
            return same_place
        if tag := getattr(call.cache, TAG, None):
            # A copy of a cache holds a prefix that another request computed.
            if tag[:2] != (self._id, id(call.cache)) or part.batch_row not in tag[2]:
                return None
            same_place = self._all[tag[2][part.batch_row][0]]
        if same_place is not None and same_place.may_go_on_from(start, len(part.tokens)):
            return same_place
        waiting = [it for it in previous if len(it.rows) == start]
        if not waiting and (same_place is None or start > len(same_place.rows)):
            waiting = [it for it in self._all if len(it.rows) == start]
        return waiting[0] if len(waiting) == 1 and not tag else None

    def _unless_ambiguous(self, before: Sequence, part: Part) -> list[int] | None:
        """The rows that a new request finds in the cache that the call before it used."""
        others = (it for it in self._all if it is not before and len(it.rows) == part.start)
        return before.rows if self.fresh or not any(others) else None

    def _extend(
        self, sequence: Sequence, part: Part, row: int, in_cache: list[int] | None
    ) -> Segment:
        start = len(sequence.rows) if part.start is None else part.start
        segment, is_first = Segment(sequence.name, start, part.tokens), not sequence.rows
        if is_first and start > 0:
            rows = (in_cache or self._computed_before(sequence.prompt, start))[:start]
            segment.cached = [] if UNSEEN in rows else rows
            sequence.rows = list(segment.cached)
            sequence.tokens = (sequence.prompt or [])[:start]
        if start > len(sequence.rows):
            why = f"it goes on from position {start}, and the tap cannot tell what came before"
            self._recorder.unfollowed(sequence.name, f"{why}; {ADVICE}")
            segment.cached = []
            sequence.rows += [UNSEEN] * (start - len(sequence.rows))
        sequence.tokens += [UNSEEN] * (start - len(sequence.tokens))
        sequence.rows[start:] = range(row, row + len(part.tokens))
        sequence.tokens[start:] = part.tokens
        if sequence.greedy and self.generating is None and sequence.prompt and not is_first:
            chosen = max(len(sequence.prompt), min(start, (sequence.last_start or 0) + 1))
            self._recorder.sampled(sequence.name, chosen, sequence.tokens[chosen : start + 1])
        sequence.last_start = None if is_first else start
        sequence.first_end = len(sequence.rows) if is_first else sequence.first_end
        return segment

    def _computed_before(self, prompt: list[int] | None, length: int) -> list[int]:
        """The rows of the first request that had the same `length` tokens as this prompt."""
        alike = (it.rows for it in self._all if prompt and it.tokens[:length] == prompt[:length])
        return next((rows for rows in alike if len(rows) >= length), [])

    def _tagged(self, call: Call, batch_row: int) -> list[int] | None:
        tag = getattr(call.cache, TAG, None)
        if not tag or tag[0] != self._id:
            # The cache of transformers was filled where this tap did not see it.
            return [] if hasattr(call.cache, "get_seq_length") else None
        # One sequence's cache may have been repeated for a whole batch.
        held = tag[2].get(batch_row if len(tag[2]) > 1 else 0)
        return list(held[1]) if held else []

    def tag(self, cache: object, parts: list[Part]) -> None:
        """Notes on a cache of transformers whose rows it holds after the latest call."""
        if hasattr(cache, "get_seq_length"):
            old = getattr(cache, TAG, None)
            held = dict(old[2]) if old and old[0] == self._id else {}
            for part, sequence in zip(parts, self.previous, strict=True):
                held[part.batch_row] = (sequence.index, tuple(sequence.rows))
            with suppress(AttributeError):
                setattr(cache, TAG, (self._id, id(cache), held))


def unpack(part: Part, previous: list[Sequence], is_only_row: bool) -> list[Part]:
    """Splits a row of the batch in which several sequences may be packed."""
    at = part.positions or []
    # Two requests may happen to stand at neighbouring positions.
    if is_only_row and len(at) > 1 and at == [len(sequence.rows) for sequence in previous]:
        return part.split(list(range(1, len(at))))
    return part.split([index for index in range(1, len(at)) if at[index] != at[index - 1] + 1])
