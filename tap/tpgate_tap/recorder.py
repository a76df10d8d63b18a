"""One rank's recording: its requests and steps, its budget, and how it ends.

Nothing here communicates between ranks, and no error here reaches the engine.
"""

import functools
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from .job import Job
from .journal import SCHEMA, Journal, Records
from .sites import HEAD, Sites
from .sketch import SKETCH_BYTES, TOP_LOGITS
from .step import DTYPES, Entry, Segment, Step

MAX_TOKENS = 100_000
MAX_BYTES = 16 << 30
TRACE_TOKENS = 512
# From finest to coarsest.
PRECISIONS = [torch.float32, torch.float16, torch.bfloat16]

log = logging.getLogger("tpgate_tap")
P = ParamSpec("P")
R = TypeVar("R")


def limit(given: int | None, variable: str, default: int) -> int:
    text = (os.environ.get(variable) or str(default)) if given is None else str(given)
    if not text.strip().isdecimal() or int(text) < 1:
        name = variable if given is None else f"`{variable.removeprefix('TPGATE_TAP_').lower()}`"
        raise ValueError(f"{name} is {text!r}; it must be a whole number above 0, as in {default}")
    return int(text)


class Budget:
    """The most tokens, and the most bytes on all ranks together, that a run records."""

    def __init__(self, max_tokens: int | None = None, max_bytes: int | None = None) -> None:
        self.max_tokens = limit(max_tokens, "TPGATE_TAP_MAX_TOKENS", MAX_TOKENS)
        self.max_bytes = limit(max_bytes, "TPGATE_TAP_MAX_BYTES", MAX_BYTES)


@dataclass
class Setup:
    folder: Path
    rank: int
    world: int
    job: Job
    collective: str
    budget: Budget
    # Which model the engine loaded; see `checkpoint.describe`.
    checkpoint: dict[str, object] | None
    trace_tokens: int = TRACE_TOKENS
    facts: dict[str, str] = field(default_factory=dict)
    # Whether the journal is whole after every write, for an engine that kills its own workers.
    always_sealed: bool = False
    # Whether the logits are recorded after the model's `logits_scaling`.
    scaled_logits: bool = False


class Recorder:
    def __init__(self, sites: Sites, setup: Setup) -> None:
        self.rank, self.world, self.shards = setup.rank, setup.world, sites.shards()
        # The forward pass that is being recorded, if there is one.
        self.step: Step | None = None
        self.recording = True
        self.rows_recorded = 0
        self.unrecorded = {"requests": 0, "tokens": 0}
        self._setup, self._names = setup, Counter[str]()
        self._layout: list[Entry] = []
        self._precision, self._closed = -1, False
        weight = next(sites.embed.parameters())
        self._row_bytes = self._estimate_row_bytes(sites, weight)
        self._journal = Journal(setup.folder, setup.rank, setup.world)
        self._write("hello", self._hello(weight.device))
        self._write("job", setup.job.record(ended=False))
        tap = {"key": setup.job.key, "trace_tokens": setup.trace_tokens, "shards": self.shards}
        self._write(
            "tap", {**tap, "scaled_logits": setup.scaled_logits, "checkpoint": setup.checkpoint}
        )

    def _ending(self, interrupted: bool, is_open: bool) -> Records:
        ending = {"interrupted": interrupted, "open": is_open, "unrecorded": self.unrecorded}
        return {"ending": ending, "job": self._setup.job.record(ended=True)}

    def _write(self, kind: str, value: object) -> None:
        is_in_step = self.step is not None and kind != "step"
        ending = self._ending(is_in_step, True) if self._setup.always_sealed else None
        self._journal.write({kind: value}, ending)

    def refresh_ending(self) -> None:
        """Brings up to date what a journal that is always sealed says of the engine."""
        if self._setup.always_sealed and not self._closed:
            self._journal.write({}, self._ending(self.step is not None, True))

    def keeps_rows(self, site_index: int) -> bool:
        """All ranks have the same input at a site, so they take turns to store it whole."""
        return site_index % self.world == self.rank

    def _estimate_row_bytes(self, sites: Sites, weight: torch.Tensor) -> int:
        """An upper bound on what one token adds to this rank's files."""
        size, kept = weight.element_size(), range(len(sites.blocks) + 1)
        total = sum(map(self.keeps_rows, kept)) * 2 * weight.shape[1] * size
        for block in sites.blocks:
            width = self.shards.get(block.path, {}).get("width", weight.shape[1])
            pieces = 4 * (width // 16 + 40)
            total += 4 * SKETCH_BYTES + pieces + (0 if block.is_mlp else width * size)
        return total + 5 * SKETCH_BYTES + 8 * TOP_LOGITS

    def _hello(self, device: torch.device) -> dict[str, object]:
        on_gpu = device.type == "cuda"
        return {
            "schema": SCHEMA,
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
                    self.recording = False
                    self.fail(f"the tap stopped at {type(error).__name__}: {error}")
                return None

        return call

    def fail(self, message: str) -> None:
        """Records an error, which fails the run, and drops the step that it interrupted."""
        self.step = None
        try:
            if not self._closed:
                self._write("runtime", message)
        except OSError as error:
            self.recording = False
            log.error("tpgate: cannot write to %s: %s", self._setup.folder, error)

    def request(self, name: str, prompt: list[int] | None, greedy: bool) -> str:
        """Records a new request, and returns a name for it that no other has."""
        unique = name
        while self._names[unique]:
            self._names[name] += 1
            unique = f"{name}-{self._names[name]}"
        self._names[unique] += 1
        self._write("request", {"name": unique, "prompt": prompt, "greedy": greedy})
        return unique

    def unfollowed(self, request: str, why: str) -> None:
        self._write("unfollowed", {"request": request, "why": why})

    def sampled(self, request: str, start: int, tokens: list[int]) -> None:
        if tokens and not self._closed:
            self._write("sampled", {"request": request, "start": start, "tokens": tokens})

    def _rows_left(self) -> int:
        budget = self._setup.budget
        bytes_left = budget.max_bytes // self.world - self._journal.size()
        return min(budget.max_tokens - self.rows_recorded, bytes_left // self._row_bytes)

    def has_room(self) -> bool:
        """Whether another step may be recorded. If the budget is spent, recording stops here."""
        self.end_step()
        if self.recording and self._rows_left() < 1:
            self._stop()
        return self.recording

    def _stop(self) -> None:
        budget, self.recording = self._setup.budget, False
        by_tokens = self.rows_recorded >= budget.max_tokens
        spent = f"{budget.max_tokens} tokens" if by_tokens else f"{budget.max_bytes} bytes"
        self._write("stopped", spent)
        log.warning("tpgate: the tap has spent its budget of %s, and records no more", spent)

    def begin_step(self, segments: list[Segment], size: int, rows: list[int]) -> None:
        """`rows` says where each token of `segments` is among the batch's `size` rows."""
        kept = rows[: max(1, self._rows_left())]
        self.unrecorded["tokens"] += len(rows) - len(kept)
        self.step = Step(self._journal.tensors, self._setup.job.key, segments, size, kept)
        self.refresh_ending()

    def is_cut(self, step: Step) -> bool:
        """Whether the budget ends inside this step."""
        return len(step.kept) < sum(len(segment.tokens) for segment in step.segments)

    def end_step(self) -> None:
        if (step := self.step) is None:
            return
        record = step.record()
        coarsest = max((PRECISIONS.index(it) for it in step.dtypes if it in PRECISIONS), default=0)
        if coarsest > self._precision:
            self._precision = coarsest
            numerics = {"precision": DTYPES[PRECISIONS[coarsest]], "exact": False}
            self._write("model", {"setup": {"numerics": numerics}})
        if step.layout != self._layout:
            self._layout = step.layout
            self._write("layout", [entry.record() for entry in step.layout])
        self._write("step", record)
        self.step, self.rows_recorded = None, self.rows_recorded + len(step.kept)
        if self.is_cut(step):
            self._stop()

    def add_logits(self, rows: list[int], logits: torch.Tensor, whole: bool) -> None:
        """`rows` are rows of the step. `whole` is whether the logits cover the vocabulary."""
        step = self.step
        if step is None or step.logit_rows or not rows or self.is_cut(step):
            return
        step.logit_rows = rows
        shard = self.shards.get(HEAD, {})
        first, width = shard.get("first"), shard.get("width", logits.shape[1])
        if not whole:
            step.add_sketches(HEAD, "partial", logits[:, :width])
        else:
            if first is not None and 0 < width < logits.shape[1]:
                step.add_sketches(HEAD, "partial", logits[:, first : first + width])
            step.add_sketches(HEAD, "result", logits)
            values, ids = logits.topk(min(TOP_LOGITS, logits.shape[1]))
            step.add_rows(HEAD, "top_ids", ids.int())
            step.add_rows(HEAD, "top_logits", values.float())
        # The logits were not copied, and the sampler will change them.
        step.flush()

    def close(self, interrupted: bool = False) -> None:
        """Seals the journal. A step that was `interrupted` is left out of it."""
        if self._closed:
            return
        try:
            if not interrupted:
                self.guarded(self.end_step)()
            self._journal.write({}, self._ending(interrupted, False))
            self._journal.close()
        except OSError as error:
            log.error("tpgate: cannot finish the journal in %s: %s", self._setup.folder, error)
        self.step, self.recording, self._closed = None, False, True
