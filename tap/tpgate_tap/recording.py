"""One rank's recording: its journal, its requests and how it ends. Its subclasses add the steps.

Nothing here communicates between ranks, and no error here reaches the engine.
"""

import errno
import logging
import socket
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from . import facts, folder
from .budget import Limits
from .job import Job
from .journal import Journal, Line, Records, line
from .request import Request
from .sites import Sites

TRACE_TOKENS = 512
# Names are counted to keep them apart, and the counts are forgotten when there are this many.
MAX_NAMES = 1 << 18
DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger("tpgate_tap")
P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Stage:
    """One of `count` pipeline stages. Ranks are numbered through the stages."""

    index: int = 0
    count: int = 1
    first_layer: int = 0
    # How many layers the largest stage has, if there are several.
    most_layers: int | None = None

    @property
    def is_last(self) -> bool:
        return self.index + 1 == self.count


@dataclass
class Setup:
    folder: Path
    rank: int
    world: int
    job: Job
    collective: str
    limits: Limits
    # Which model the engine loaded; see `checkpoint.describe`.
    checkpoint: dict[str, object] | None
    # The config that the engine computes by, which may not be its checkpoint's.
    config: dict[str, object] | None
    trace_tokens: int = TRACE_TOKENS
    facts: dict[str, str] = field(default_factory=dict)
    # Whether the journal is whole after every write, for an engine that kills its own workers.
    always_sealed: bool = False
    # Whether the logits are recorded after the model's `logits_scaling`.
    scaled_logits: bool = False
    # For a recording of the KV cache alone, the `cache` of the journal's `tap` record.
    cache: dict[str, object] | None = None
    stage: Stage = field(default_factory=Stage)
    # For one of several data-parallel replicas, the `replica` of that record.
    replica: dict[str, object] | None = None
    # Whether a trainer has replaced the weights, so that only the digests say which they are.
    weights_replaced: bool = False

    @property
    def stage_world(self) -> int:
        return self.world // self.stage.count

    @property
    def stage_rank(self) -> int:
        return self.rank % self.stage_world


@dataclass
class Served:
    """What the engine has done, whether it was recorded or not."""

    requests: int = 0
    steps: int = 0
    tokens: int = 0
    # The requests that the tap could not follow, and its reason for the first of them.
    unfollowed: int = 0
    why_unfollowed: str | None = None
    # The requests that a full disk or a slow writer kept out of the recording.
    dropped: int = 0


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in DISK_IS_FULL


def log_own_error(error: Exception) -> str:
    """Logs an error of the tap's that is being handled, and returns the journal's reason for it."""
    log.exception("tpgate: the tap stopped recording, and the engine goes on")
    return f"the tap stopped at {type(error).__name__}: {error}"


class Recording:
    def __init__(self, sites: Sites, setup: Setup) -> None:
        # These two are within the rank's pipeline stage.
        self.rank, self.world, self.shards = setup.stage_rank, setup.stage_world, sites.shards()
        self.is_in_step, self.recording, self._closed = False, True, False
        self.served = Served()
        # Why it holds no more than it does, if the disk or the writer could not keep up.
        self.lost: str | None = None
        self.stage, self._setup, self._names = setup.stage, setup, Counter[str]()

        if setup.rank == 0:
            folder.write_header(setup.folder, setup.world, setup.weights_replaced)
        self._journal = Journal(setup.folder / f"rank-{setup.rank}.jsonl")
        tap = {
            "key": setup.job.key,
            "trace_tokens": setup.trace_tokens,
            "shards": self.shards,
            "scaled_logits": setup.scaled_logits,
            "checkpoint": setup.checkpoint,
            "config": setup.config,
            "cache": setup.cache,
            "first_layer": setup.stage.first_layer,
            "replica": setup.replica,
        }
        hello, job = self._hello(sites.first_weight().device), setup.job.record(False)
        first = [line("hello", hello), line("job", job), line("tap", tap)]
        self._journal.write(first, self._open_ending())

    def _ending(self, interrupted: bool, is_open: bool) -> Records:
        served = vars(self.served)
        ending = {"interrupted": interrupted, "open": is_open, "served": served, "lost": self.lost}
        return {"ending": ending, "job": self._setup.job.record(ended=True)}

    def _open_ending(self) -> Records | None:
        return self._ending(self.is_in_step, True) if self._setup.always_sealed else None

    def _write(self, *lines: Line) -> None:
        if not self._closed and (lines or self._setup.always_sealed):
            self._journal.write(list(lines), self._open_ending())

    def _hello(self, device: torch.device) -> dict[str, object]:
        on_gpu = device.type == "cuda"
        of_model = facts.of_model(self._setup.checkpoint, self._setup.config)
        return {
            "schema": folder.SCHEMA,
            "run_id": "tap",
            "rank": self._setup.rank,
            "world": self._setup.world,
            "host": socket.gethostname(),
            "device": f"GPU-{torch.cuda.get_device_properties(device).uuid}" if on_gpu else "cpu",
            "backend": device.type,
            "collective": self._setup.collective,
            "facts": facts.of_libraries() | of_model | self._setup.facts,
        }

    def guarded(self, function: Callable[P, R]) -> Callable[P, R | None]:
        """Wraps the tap's own code, so that an error in it ends the recording and nothing else."""

        def call(*args: P.args, **kwargs: P.kwargs) -> R | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                # Only a journal that is always sealed has room for its ending on a full disk.
                if is_disk_full(error) and self._setup.always_sealed:
                    self.lose("the disk is full")
                elif self.recording:
                    self.stop("runtime", log_own_error(error))
                return None

        return call

    def stop(self, kind: str, why: str) -> None:
        """Records nothing more. `kind` is the record that gives the reason, which fails the run."""
        self.recording = False
        self._record_error(kind, why)

    def engine_raised(self, where: str, error: BaseException) -> None:
        """Records an error of the engine's, which fails the run."""
        self._record_error("runtime", f"{where} raised {type(error).__name__}: {error}")

    def lose(self, why: str) -> None:
        """Records no more requests, but goes on counting them. That does not fail the run."""
        if self.lost is None:
            log.warning("tpgate: the tap drops requests, since %s", why)
            self.lost = why
            self._abandon_step()
        self._try_to_write()

    def _abandon_step(self) -> None:
        self.is_in_step = False

    def _record_error(self, kind: str, message: str) -> None:
        self._abandon_step()
        self._try_to_write(line(kind, message))

    def _try_to_write(self, *lines: Line) -> None:
        try:
            if not self._closed:
                self._journal.write(list(lines), self._open_ending())
        except OSError as error:
            self.recording = False
            log.error("tpgate: cannot write to %s: %s", self._setup.folder, error)

    def request(
        self,
        name: str,
        prompt: list[int] | None,
        sampling: dict[str, object] | None,
        max_new_tokens: int | None = None,
        reports_end: bool = False,
    ) -> Request:
        """Counts a new request, and gives it a name that no other in the recording has."""
        if len(self._names) > MAX_NAMES:
            self._names = Counter(request.name for request in self._held())
        unique = name
        while self._names[unique]:
            self._names[name] += 1
            unique = f"{name}-{self._names[name]}"
        self._names[unique] += 1
        number, self.served.requests = self.served.requests, self.served.requests + 1
        return Request(unique, number, prompt, sampling, max_new_tokens, reports_end)

    def _held(self) -> Iterable[Request]:
        raise NotImplementedError

    def enter(self, request: Request) -> None:
        """Puts a request into the journal, although none of its tokens may be recorded."""
        raise NotImplementedError

    def unfollowed(self, request: Request, why: str) -> None:
        if request.is_unfollowed:
            return
        request.is_unfollowed = True
        self.served.unfollowed += 1
        self.served.why_unfollowed = self.served.why_unfollowed or why
        self.enter(request)
        request.cut()
        self._write(*self._about(request, "unfollowed", {"request": request.name, "why": why}))

    def sampled(self, request: Request, start: int, tokens: list[int]) -> None:
        if request.is_cut:
            tokens = tokens[: max(0, request.length + 1 - start)]
        if tokens:
            record = {"request": request.name, "start": start, "tokens": tokens}
            self._write(*self._about(request, "sampled", record))

    def ended(self, request: Request, is_complete: bool = True) -> None:
        """The engine is done with a request. Unless it `is_complete`, it was broken off."""
        if request.has_ended:
            return
        request.has_ended = True
        self.served.dropped += self.lost is not None
        if not is_complete:
            request.cut()
        if not request.is_cut:
            self._write(*self._about(request, "ended", request.name))

    def _about(self, request: Request, kind: str, value: object) -> list[Line]:
        is_written = request.is_held and self.recording and self.lost is None
        return [line(kind, value, request)] if is_written else []

    def close(self, interrupted: bool = False) -> None:
        """Seals the journal."""
        if self._closed:
            return
        try:
            self._journal.close(self._ending(interrupted, False))
        except OSError as error:
            log.error("tpgate: cannot finish the journal in %s: %s", self._setup.folder, error)
        self.recording, self._closed = False, True
