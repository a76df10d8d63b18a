"""What the recorder knows of one request, and of its tokens in one forward pass."""

import time
from dataclasses import dataclass, field
from itertools import groupby


@dataclass(eq=False)
class Request:
    name: str
    # Its place among all the requests that the engine has served.
    number: int
    prompt: list[int] | None
    # The journal's `sampling`, if the tap knows how the request's tokens are chosen.
    sampling: dict[str, object] | None
    max_new_tokens: int | None
    # Whether the tap will be told when it ends. If not, it counts as running only during its steps.
    reports_end: bool
    arrived: float = field(default_factory=time.time)
    # The ids that its client may know it by.
    aliases: list[str] = field(default_factory=list)
    # Whether it asked to be recorded, or an audit asked for it to be kept.
    has_asked: bool = False
    # The journal's `adapter`, if it uses one.
    adapter: dict[str, object] | None = None

    # The engine's rows that the recording holds. Rows are numbered through the engine's whole life.
    rows: list[range] = field(default_factory=list)
    # How much of the budget it takes.
    tokens: int = 0
    # The position after its latest recorded token.
    length: int = 0
    # How many of its first tokens came from a cache.
    cached_tokens: int = 0
    is_held: bool = False
    # Whether its later tokens are left out of the recording.
    is_cut: bool = False
    # Whether the recording lacks any of it, or any of its cached prefix.
    is_partial: bool = False
    is_unfollowed: bool = False
    has_ended: bool = False
    # Whether earlier pipeline stages have yet to hear of its end, and so count it as running.
    is_running_elsewhere: bool = False
    # The earlier requests that computed its cached prefix, and how many later ones need it.
    needs: set["Request"] = field(default_factory=set)
    needed_by: int = 0

    def cut(self) -> None:
        self.is_cut = self.is_partial = True

    def record(self) -> dict[str, object]:
        own = {"name": self.name, "prompt": self.prompt, "sampling": self.sampling}
        more = {"adapter": self.adapter} if self.adapter else {}
        return {**own, "time": round(self.arrived, 3), "aliases": self.aliases, **more}


def runs(rows: list[int]) -> list[list[int]]:
    """Row numbers as pairs of a first one and a count."""
    groups = groupby(enumerate(rows), key=lambda pair: pair[1] - pair[0])
    return [[run[0][1], len(run)] for run in (list(run) for _, run in groups)]


@dataclass
class Segment:
    """Consecutive tokens of one request in one step."""

    request: Request
    start: int
    tokens: list[int]
    # Where each token is in the engine's flattened batch.
    batch_rows: list[int]
    # The number of its first row.
    first_row: int
    # After a cache hit, the rows that computed the positions before `start`.
    cached: list[int] = field(default_factory=list)
    # Whether it follows a cached prefix that the budget has left out of the recording.
    prefix_is_unrecorded: bool = False
    # Whether its rows were read from the KV cache at a hit, and not computed for this request.
    loaded: bool = False
    # Whether some of those rows mean nothing, since a sliding window had let go of their blocks.
    has_gaps: bool = False
    # The layers whose cached prefix came from other rows than `cached`, each with those rows.
    cached_in_layers: list[tuple[list[int], list[int]]] = field(default_factory=list)

    def record(self) -> dict[str, object]:
        own = {"request": self.request.name, "start": self.start, "tokens": self.tokens}
        if self.prefix_is_unrecorded:
            return {**own, "prefix_is_unrecorded": True}
        if self.cached:
            own["cached"] = runs(self.cached)
        if self.cached_in_layers:
            own["cached_in_layers"] = [
                {"layers": at, "cached": runs(it)} for at, it in self.cached_in_layers
            ]
        return own | {name: True for name in ("loaded", "has_gaps") if getattr(self, name)}
