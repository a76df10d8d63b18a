"""One rank's recording: its requests and steps, and how it ends.

Nothing here communicates between ranks, and no error here reaches the engine.
"""

import functools
import logging
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from . import folder
from .budget import Budget, Limits, depend
from .job import Job
from .journal import Journal, Line, Records, line
from .request import Request, Segment
from .sites import HEAD, Sites
from .sizes import capacity, row_bytes
from .sketch import TOP_LOGITS
from .step import Entry, Step
from .tensor_file import TensorFile

TRACE_TOKENS = 512
# Names are counted to keep them apart, and the counts are forgotten when there are this many.
MAX_NAMES = 1 << 18

log = logging.getLogger("tpgate_tap")
P = ParamSpec("P")
R = TypeVar("R")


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


@dataclass
class Served:
    """What the engine has done, whether it was recorded or not."""

    requests: int = 0
    steps: int = 0
    tokens: int = 0
    # The requests that the tap could not follow, and its reason for the first of them.
    unfollowed: int = 0
    why_unfollowed: str | None = None


class Recorder:
    def __init__(self, sites: Sites, setup: Setup) -> None:
        self.rank, self.world, self.shards = setup.rank, setup.world, sites.shards()
        # What is being recorded of the current forward pass, if anything is.
        self.step: Step | None = None
        self.is_in_step, self.recording, self._closed = False, True, False
        self.served = Served()
        self._setup, self._names = setup, Counter[str]()
        self._layout: list[Entry] = []
        self._model: dict[str, object] | None = None
        self._owners: dict[int, Request] = {}
        self._pages: dict[Request, list[int]] = {}
        self._has_dropped = False

        if self.rank == 0:
            folder.write_header(setup.folder, self.world)
        self._journal = Journal(setup.folder / f"rank-{self.rank}.jsonl")
        page_bytes = row_bytes(sites, self.world)
        self._tensors = TensorFile(setup.folder / f"rank-{self.rank}.bin", page_bytes)
        tap = {
            "key": setup.job.key,
            "trace_tokens": setup.trace_tokens,
            "shards": self.shards,
            "scaled_logits": setup.scaled_logits,
            "checkpoint": setup.checkpoint,
            "config": setup.config,
        }
        hello, job = self._hello(next(sites.embed.parameters()).device), setup.job.record(False)
        self._write(line("hello", hello), line("job", job), line("tap", tap))
        self.budget = Budget(capacity(setup.limits, sites, self.world, self._journal.size()))

    def _ending(self, interrupted: bool, is_open: bool) -> Records:
        ending = {"interrupted": interrupted, "open": is_open, "served": vars(self.served)}
        return {"ending": ending, "job": self._setup.job.record(ended=True)}

    def _open_ending(self) -> Records | None:
        return self._ending(self.is_in_step, True) if self._setup.always_sealed else None

    def _write(self, *lines: Line) -> None:
        if not self._closed and (lines or self._setup.always_sealed):
            self._journal.write(list(lines), self._open_ending())

    def keeps_rows(self, site_index: int) -> bool:
        """All ranks have the same input at a site, so they take turns to store it whole."""
        return site_index % self.world == self.rank

    def _hello(self, device: torch.device) -> dict[str, object]:
        on_gpu = device.type == "cuda"
        return {
            "schema": folder.SCHEMA,
            "run_id": "tap",
            "rank": self.rank,
            "world": self.world,
            "host": socket.gethostname(),
            "device": f"GPU-{torch.cuda.get_device_properties(device).uuid}" if on_gpu else "cpu",
            "backend": device.type,
            "collective": self._setup.collective,
            "facts": {"torch": str(torch.__version__), **self._setup.facts},
        }

    def guarded(self, function: Callable[P, R]) -> Callable[P, R | None]:
        """Wraps the tap's own code, so that an error in it ends the recording and nothing else."""

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if self.recording:
                    log.exception("tpgate: the tap stopped recording, and the engine goes on")
                    self.stop("runtime", f"the tap stopped at {type(error).__name__}: {error}")
                return None

        return call

    def stop(self, kind: str, why: str) -> None:
        """Records nothing more. `kind` is the record that gives the reason, which fails the run."""
        self.recording = False
        self._record_error(kind, why)

    def engine_raised(self, where: str, error: BaseException) -> None:
        """Records an error of the engine's, which fails the run."""
        self._record_error("runtime", f"{where} raised {type(error).__name__}: {error}")

    def _record_error(self, kind: str, message: str) -> None:
        if self.step is not None:
            for segment, block in zip(self.step.segments, self.step.blocks, strict=True):
                segment.request.cut()
                self._tensors.release(block.pages)
        self.step, self.is_in_step = None, False
        try:
            self._write(line(kind, message))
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
            self._names = Counter(request.name for request in self.budget.held)
        unique = name
        while self._names[unique]:
            self._names[name] += 1
            unique = f"{name}-{self._names[name]}"
        self._names[unique] += 1
        number, self.served.requests = self.served.requests, self.served.requests + 1
        return Request(unique, number, prompt, sampling, max_new_tokens, reports_end)

    def enter(self, request: Request) -> None:
        """Puts a request into the journal, although none of its tokens may be recorded."""
        if not (request.is_held or request.is_cut):
            self._spend({request: 1})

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
        if not is_complete:
            request.cut()
        if not request.is_cut:
            self._write(*self._about(request, "ended", request.name))

    def _about(self, request: Request, kind: str, value: object) -> list[Line]:
        return [line(kind, value, request)] if request.is_held and self.recording else []

    def _spend(self, wanted: dict[Request, int]) -> None:
        if self.budget.has_room(sum(wanted.values())):
            self.budget.spend(wanted)
        else:
            with self._tensors.unless_being_read() as may_drop:
                self._drop(self.budget.spend(wanted, may_drop))
        new = [request for request, count in wanted.items() if count and not request.is_held]
        lines = []
        for request in new:
            request.is_held = True
            record = {"name": request.name, "prompt": request.prompt, "sampling": request.sampling}
            lines.append(line("request", record, request))
        self._write(*lines)

    def _drop(self, requests: list[Request]) -> None:
        if not self._has_dropped:
            self._has_dropped = True
            log.warning(
                "tpgate: the tap's budget of %d tokens is full; from now on it keeps requests "
                "from all through the engine's life, and the newest",
                self.budget.capacity,
            )
        held = [request for request in requests if request.is_held]
        for request in held:
            request.is_held = False
        if held:
            self._journal.drop(held, self._open_ending())
        for request in held:
            self._tensors.release(self._pages.pop(request, []))
            for row in (row for rows in request.rows for row in rows):
                del self._owners[row]

    def begin_step(self, segments: list[Segment], size: int, model: dict[str, object]) -> None:
        """`size` is the number of rows in the batch, and `model` is from `arithmetic.describe`.

        The segments' rows must be numbered on from `served.tokens`.
        """
        self.end_step()
        self.served.steps += 1
        self.served.tokens += sum(len(segment.tokens) for segment in segments)
        self.is_in_step = True
        # A segment that fills a cache block comes before one that hits it in the same step.
        segments = sorted((it for it in segments if not it.request.is_cut), key=lambda it: it.start)
        self._find_prefixes(segments)
        wanted = Counter[Request]()
        for segment in segments:
            wanted[segment.request] += len(segment.tokens)
        self._spend(wanted)
        kept = []
        for segment in segments:
            if count := min(wanted[request := segment.request], len(segment.tokens)):
                wanted[request] -= count
                tokens, rows = segment.tokens[:count], segment.batch_rows[:count]
                kept.append(replace(segment, tokens=tokens, batch_rows=rows))
                request.rows.append(range(segment.first_row, segment.first_row + count))
                request.length = segment.start + count
                self._owners |= dict.fromkeys(request.rows[-1], request)
        if kept and model != self._model:
            self._model = model
            self._write(line("model", model))
        kept.sort(key=lambda segment: segment.first_row)
        self.step = Step(self._tensors, self._setup.job.key, kept, size) if kept else None

    def _find_prefixes(self, segments: list[Segment]) -> None:
        """Ties each request that hit the cache to those that computed its prefix."""
        hits = [segment for segment in segments if segment.cached]
        in_step = {
            row: segment.request
            for segment in (segments if hits else ())
            for row in range(segment.first_row, segment.first_row + len(segment.tokens))
        }
        for segment in hits:
            request = segment.request
            owners = {self._owners.get(row) or in_step.get(row) for row in segment.cached}
            request.cached_tokens = request.cached_tokens or segment.start
            if None in owners:
                segment.prefix_is_unrecorded = request.is_partial = True
                continue
            for owner in filter(None, owners):
                depend(request, owner)

    def end_step(self) -> None:
        step, lines = self.step, []
        if step is not None:
            records = step.records()
            # A layout with logits also serves a step in which no row has any.
            has_logits = any(step.logit_rows)
            if step.layout != [it for it in self._layout if has_logits or not is_of_logits(it)]:
                self._layout = step.layout
                lines.append(line("layout", [entry.record() for entry in step.layout]))
            steps = zip(step.segments, records, step.blocks, strict=True)
            for segment, record, block in sorted(steps, key=lambda it: it[0].start):
                lines.append(line("step", record, segment.request))
                self._pages.setdefault(segment.request, []).extend(block.pages)
                self._allow_for(len(block.pages), len(segment.tokens))
        if self.is_in_step:
            self.step, self.is_in_step = None, False
            self._write(*lines)

    def _allow_for(self, pages: int, tokens: int) -> None:
        """Shrinks the budget if a token takes more than the page that was expected."""
        if pages > tokens:
            most = self._setup.limits.max_bytes // self.world // self._tensors.page_bytes
            self.budget.capacity = min(self.budget.capacity, most // -(-pages // tokens))

    def add_logits(self, place_of: dict[int, int], logits: torch.Tensor, whole: bool) -> None:
        """Ends the step. `place_of` maps rows of the batch to rows of `logits`, and `whole` is
        whether those cover the vocabulary."""
        step = self.step
        if step is not None and (kept := step.begin_logits(place_of, logits)) is not None:
            shard = self.shards.get(HEAD, {})
            first, width = shard.get("first"), shard.get("width", kept.shape[1])
            if not whole:
                step.add_sketches(HEAD, "partial", kept[:, :width])
            else:
                if first is not None and 0 < width < kept.shape[1]:
                    step.add_sketches(HEAD, "partial", kept[:, first : first + width])
                step.add_sketches(HEAD, "result", kept)
                values, ids = kept.topk(min(TOP_LOGITS, kept.shape[1]))
                step.add_rows(HEAD, "top_ids", ids.int())
                step.add_rows(HEAD, "top_logits", values.float())
        # The logits were not copied, and the sampler will change them.
        self.end_step()

    def close(self, interrupted: bool = False) -> None:
        """Seals the journal. A step that was `interrupted` is left out of it."""
        if self._closed:
            return
        try:
            if not interrupted:
                self.guarded(self.end_step)()
            self._journal.close(self._ending(interrupted, False))
            self._tensors.file.close()
        except OSError as error:
            log.error("tpgate: cannot finish the journal in %s: %s", self._setup.folder, error)
        self.step, self.recording, self._closed = None, False, True


def is_of_logits(entry: Entry) -> bool:
    return entry.module == HEAD and entry.tensor not in ("residual", "input")
