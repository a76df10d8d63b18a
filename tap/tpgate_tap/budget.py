"""Decides which requests a recording holds.

Every new request is recorded. Once the budget is full, others are dropped to make room, so that
those that stay are spread evenly over the engine's life. The decisions depend only on the requests
and their lengths, so ranks that never communicate all make the same ones.
"""

import os
from dataclasses import dataclass

from .request import Request

MAX_TOKENS = 100_000
MAX_BYTES = 16 << 30
# A request that was recorded only in part is kept this much less readily than a whole one.
PARTIAL_WEIGHT = 0.25


def limit(given: int | None, variable: str, default: int) -> int:
    text = (os.environ.get(variable) or str(default)) if given is None else str(given)
    if not text.strip().isdecimal() or int(text) < 1:
        name = variable if given is None else f"`{variable.removeprefix('TPGATE_TAP_').lower()}`"
        raise ValueError(f"{name} is {text!r}; it must be a whole number above 0, as in {default}")
    return int(text)


@dataclass(frozen=True)
class Limits:
    """The most tokens, and the most bytes on all ranks together, that a recording holds."""

    max_tokens: int
    max_bytes: int

    @staticmethod
    def read(max_tokens: int | None = None, max_bytes: int | None = None) -> "Limits":
        return Limits(
            limit(max_tokens, "TPGATE_TAP_MAX_TOKENS", MAX_TOKENS),
            limit(max_bytes, "TPGATE_TAP_MAX_BYTES", MAX_BYTES),
        )

    def share(self, tokens: int, size: int) -> float:
        """How much of the budget this many tokens take, in files of this size."""
        return max(tokens / self.max_tokens, size / self.max_bytes)


class Budget:
    """`capacity` is in tokens."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        # The requests in the recording, oldest first.
        self.held: dict[Request, None] = {}

    def has_room(self, tokens: int) -> bool:
        return self.used + tokens <= self.capacity

    def spend(self, wanted: dict[Request, int], may_drop: bool = True) -> list[Request]:
        """Makes room for a step's tokens, and returns the requests that were dropped for it.

        `wanted` has each request's number of tokens, and is left with the numbers to record.
        """
        self.held |= dict.fromkeys(wanted)
        dropped = []
        if not self.has_room(sum(wanted.values())):
            self._cut_overlong(wanted)
            running = [it for it in self.held if is_running(it, wanted)]
            while may_drop and not self.has_room(sum(wanted.values())):
                if (victim := self._choose(running, wanted)) is None:
                    break
                running = [it for it in running if it is not victim]
                wanted.pop(victim, None)
                dropped.append(victim)
                self._drop(victim)
        for request in sorted(wanted, key=lambda it: it.number):
            if not self.has_room(wanted[request]):
                wanted[request] = max(0, self.capacity - self.used)
                request.cut()
            request.tokens += wanted[request]
            self.used += wanted[request]
            if request.tokens == 0:
                dropped.append(request)
                self._drop(request)
        return dropped

    def _cut_overlong(self, wanted: dict[Request, int]) -> None:
        """A prompt that is longer than the whole budget displaces at most a quarter of it."""
        free = self.capacity - self.used
        for request, count in wanted.items():
            most = max(free, self.capacity // 4 - request.tokens, 0)
            if max(own_prompt(request), count) > self.capacity and count > most:
                wanted[request] = most
                request.cut()

    def _will_fit(self, request: Request) -> bool:
        # The last token of an answer is never fed.
        fed = own_prompt(request) + (request.max_new_tokens or 1) - 1
        return not request.is_partial and fed <= self.capacity

    def _choose(self, running: list[Request], wanted: dict[Request, int]) -> Request | None:
        """The request to drop. The oldest running one is never chosen, so that it can finish."""
        is_crowded = sum(it.tokens + wanted.get(it, 0) for it in running) > self.capacity // 2
        younger = [it for it in running[1:] if not it.needed_by]
        younger = [it for it in younger if not it.has_asked] or younger
        if is_crowded and (partial := [it for it in younger if it.is_partial]):
            return partial[-1]
        if is_crowded and len(younger) > 1:
            return younger[-2]
        will_fit = all(map(self._will_fit, running))
        if will_fit or not is_crowded:
            finished = self._closest_to_others(set(running), will_fit and len(running) == 1)
            if finished is not None:
                return finished
        return younger[-1] if younger else None

    def _closest_to_others(self, running: set[Request], may_be_last: bool) -> Request | None:
        """The finished request that would leave the smallest gap. `may_be_last` is whether that may
        be the only whole one."""
        held = list(self.held)
        whole = [it for it in held if it not in running and not it.is_partial]
        # The newest and the oldest whole request go last, in that order.
        ends = {whole[-1]: 1, whole[0]: 2} if whole else {}
        numbers = [-1, *(it.number for it in held), held[-1].number + 1]

        def loss(at: int) -> tuple[bool, int, float]:
            request, gap = held[at], numbers[at + 2] - numbers[at]
            weight = PARTIAL_WEIGHT if request.is_partial else 1
            return request.has_asked, ends.get(request, 0), gap * weight

        spared = running | set(whole if len(whole) == 1 and not may_be_last else ())
        free = (at for at, it in enumerate(held) if it not in spared and not it.needed_by)
        chosen = min(free, key=loss, default=None)
        return None if chosen is None else held[chosen]

    def _drop(self, request: Request) -> None:
        del self.held[request]
        self.used -= request.tokens
        for earlier in request.needs:
            earlier.needed_by -= 1
        request.needs = set()
        request.cut()


def is_running(request: Request, wanted: dict[Request, int]) -> bool:
    is_over = request.has_ended or request.is_cut
    return (
        request in wanted or request.is_running_elsewhere or (request.reports_end and not is_over)
    )


def own_prompt(request: Request) -> int:
    return len(request.prompt or ()) - request.cached_tokens


def depend(request: Request, earlier: Request) -> None:
    """Keeps `earlier` for as long as `request` is kept. Only a later request can do that to an
    earlier one, or else two could keep each other for ever."""
    if earlier.number < request.number and earlier not in request.needs:
        request.needs.add(earlier)
        earlier.needed_by += 1
