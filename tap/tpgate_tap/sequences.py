"""Works out which request each token of a forward pass belongs to, for `Tap`."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

from .calls import Call, Part
from .recorder import Recorder
from .request import Request, Segment
from .sampling import Sampling

# A cache of transformers gets this attribute, which says whose rows it holds. A copy of the cache
# has it too, and that is how a reused prefix is traced to the request that computed it.
TAG = "_tpgate_tap"
# It stands for a row or a token that the tap did not see.
UNSEEN = -1
# It stands for a row that the tap saw, and has forgotten.
FORGOTTEN = -2
# So many requests are remembered, beside those that the recording holds, and as many caches.
REMEMBERED = 4096
# Without its prompt, a request that drops a whole step is speculating only if the step is short.
MAX_DRAFTS = 8
ADVICE = "name the requests with tap.begin() or tap.batch()"


@dataclass(eq=False)
class Sequence:
    request: Request
    # For each position so far, its token and the row that computed it.
    tokens: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    # Where its latest segment began, or None before the second segment.
    last_start: int | None = None
    # Where its first segment ended.
    first_end: int = 0
    # The engine's step in which it was last fed.
    last_step: int = 0
    # How many tokens it has been fed, at whichever positions.
    fed: int = 0

    @property
    def prompt(self) -> list[int] | None:
        return self.request.prompt

    def has_fed_its_prompt(self) -> bool:
        return len(self.rows) >= len(self.prompt or [UNSEEN])

    def claims(self, part: Part) -> bool:
        """Whether tokens at a position that does not follow on are this request's all the same.

        The engine has then lost its place or its cache, or computes the request again.
        """
        if self.prompt is None or part.start is None or self.request.has_ended:
            return False
        if not self.has_fed_its_prompt():
            places = (part.start, len(self.rows), self.fed)
            return any(self.prompt[at : at + len(part.tokens)] == part.tokens for at in places)
        return part.start == 0 and (len(part.tokens) == 1 or part.tokens[:-1] == self.tokens)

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
        # The prompt and the settings of each request that the user announced.
        self.announced: dict[str, tuple[list[int] | None, Sampling | None]] = {}
        # The names and the token counts that the user gave for the next call.
        self.next_batch: tuple[list[str], list[int] | None] | None = None
        # The requests of the `generate` call that is running, by their row of the batch.
        self.generating: list[Sequence] | None = None
        self.previous: list[Sequence] = []
        # They are listed by their requests' numbers.
        self._all: dict[int, Sequence] = {}
        self._has_forgotten, self._forget_at = False, 2 * REMEMBERED
        self._by_name: dict[str, Sequence] = {}
        self._by_cache: dict[int, list[Sequence]] = {}

    def create(
        self,
        name: str,
        prompt: list[int] | None = None,
        sampling: Sampling | None = None,
        max_new_tokens: int | None = None,
    ) -> Sequence:
        """Only `generate` gives `max_new_tokens`, and only there does the tap see a request end."""
        announced = self.announced.pop(name, (None, None))
        if prompt is None:
            prompt, sampling = announced
        reports_end = max_new_tokens is not None
        request = self._recorder.request(name, prompt, sampling, max_new_tokens, reports_end)
        sequence = Sequence(request, last_step=self._recorder.served.steps)
        self._by_name[name] = self._all[request.number] = sequence
        if len(self._all) > self._forget_at:
            self._forget()
        return sequence

    def _forget(self) -> None:
        recent = set(sorted(self._all.values(), key=lambda it: it.last_step)[-REMEMBERED:])
        self._all = {at: it for at, it in self._all.items() if it.request.is_held or it in recent}
        known = self._by_name.items()
        self._by_name = {name: it for name, it in known if it.request.number in self._all}
        self._has_forgotten, self._forget_at = True, len(self._all) + REMEMBERED

    def end_all(self, interrupted: bool) -> None:
        """Ends the requests, as the tap closes. If the engine was `interrupted`, those that it was
        working on are not complete. Otherwise all are, even one that it never began."""
        for name, (prompt, _) in list(self.announced.items()):
            if prompt and not interrupted:
                self._recorder.enter(self.create(name).request)
        for sequence in self._all.values():
            is_over = sequence.has_fed_its_prompt() and sequence not in self.previous
            self._recorder.ended(sequence.request, is_complete=is_over or not interrupted)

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

        segments, owners, row = [], list[Sequence](), self._recorder.served.tokens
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
            self._by_cache.pop(id(call.cache), None)
            self._by_cache[id(call.cache)] = owners
            if len(self._by_cache) > REMEMBERED:
                del self._by_cache[next(iter(self._by_cache))]
        return segments, parts

    def _continued(
        self, call: Call, part: Part, same_place: Sequence | None, previous: list[Sequence]
    ) -> Sequence | None:
        start = part.start
        if self.fresh:
            return None
        # A new cache may have the address of an old one, so the call before is asked too.
        latest = self.previous[:1] if len(self.previous) == len(previous) == 1 else []
        claimants = [*latest, same_place] if start == 0 else [same_place]
        if claimant := next((it for it in claimants if it and it.claims(part)), None):
            return claimant
        if start == 0:
            return None
        if start is None:
            return same_place
        if tag := getattr(call.cache, TAG, None):
            # A copy of a cache holds a prefix that another request computed.
            if tag[:2] != (self._id, id(call.cache)) or part.batch_row not in tag[2]:
                return None
            same_place = self._all.get(tag[2][part.batch_row][0])
        if same_place is not None and same_place.may_go_on_from(start, len(part.tokens)):
            return same_place
        waiting = [it for it in previous if len(it.rows) == start]
        if not waiting and (same_place is None or start > len(same_place.rows)):
            waiting = [it for it in self._all.values() if len(it.rows) == start]
        return waiting[0] if len(waiting) == 1 and not tag else None

    def _unless_ambiguous(self, before: Sequence, part: Part) -> list[int] | None:
        """The rows that a new request finds in the cache that the call before it used."""
        others = (
            it for it in self._all.values() if it is not before and len(it.rows) == part.start
        )
        return before.rows if self.fresh or not any(others) else None

    def _extend(
        self, sequence: Sequence, part: Part, row: int, in_cache: list[int] | None
    ) -> Segment:
        start = len(sequence.rows) if part.start is None else part.start
        segment = Segment(sequence.request, start, part.tokens, part.rows, row)
        is_first, length = not sequence.rows, len(sequence.rows)
        if is_first and start > 0:
            rows = (in_cache or self._computed_before(sequence.prompt, start))[:start]
            segment.cached = [] if UNSEEN in rows else rows
            sequence.rows = list(segment.cached)
            sequence.tokens = (sequence.prompt or [])[:start]
        if start > len(sequence.rows):
            # If a request with a known prompt leaves a gap, the audit names that as the fault.
            if is_first or sequence.prompt is None:
                why = f"it goes on from position {start}, and the tap cannot tell what came before"
                self._recorder.unfollowed(sequence.request, f"{why}; {ADVICE}")
            segment.cached = []
            sequence.rows += [UNSEEN] * (start - len(sequence.rows))
        sequence.tokens += [UNSEEN] * (start - len(sequence.tokens))
        sequence.rows[start:] = range(row, row + len(part.tokens))
        sequence.tokens[start:] = part.tokens
        if sequence.request.sampling and self.generating is None and sequence.prompt:
            # An engine without a cache feeds the whole sequence again, with one token more.
            last = length if start == 0 and len(part.tokens) == length + 1 else start
            first = last if last > start else min(start, (sequence.last_start or 0) + 1)
            chosen = max(len(sequence.prompt), first)
            if not is_first and start <= length:
                self._recorder.sampled(sequence.request, chosen, sequence.tokens[chosen : last + 1])
        sequence.last_start = None if is_first else start
        sequence.first_end = len(sequence.rows) if is_first else sequence.first_end
        sequence.last_step = self._recorder.served.steps
        sequence.fed += len(part.tokens)
        return segment

    def _computed_before(self, prompt: list[int] | None, length: int) -> list[int]:
        """The rows of the first request that had the same `length` tokens as this prompt."""
        alike = (
            it.rows for it in self._all.values() if prompt and it.tokens[:length] == prompt[:length]
        )
        unknown = [FORGOTTEN] * length if self._has_forgotten else []
        return next((rows for rows in alike if len(rows) >= length), unknown)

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
                held[part.batch_row] = (sequence.request.number, tuple(sequence.rows))
            with suppress(AttributeError):
                setattr(cache, TAG, (self._id, id(cache), held))


def unpack(part: Part, previous: list[Sequence], is_only_row: bool) -> list[Part]:
    """Splits a row of the batch in which several sequences may be packed."""
    at = part.positions or []
    # Two requests may happen to stand at neighbouring positions.
    if is_only_row and len(at) > 1 and at == [len(sequence.rows) for sequence in previous]:
        return part.split(list(range(1, len(at))))
    return part.split([index for index in range(1, len(at)) if at[index] != at[index - 1] + 1])
