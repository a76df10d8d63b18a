"""A recording that holds the requests which its budget chooses, and is written step by step."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from .budget import Budget, depend
from .journal import line
from .recording import Recording, Setup, log
from .request import Request, Segment
from .retention import kept_requests
from .sites import HEAD, Sites
from .sizes import capacity, of_largest_stage, row_bytes
from .sketch import TOP_LOGITS
from .step import Entry, Step, top_of_shard
from .tensor_file import TensorFile


class Recorder(Recording):
    def __init__(self, sites: Sites, setup: Setup, page_bytes: int | None = None) -> None:
        """`page_bytes` is the size of a token's tensors, if those are not all of its sites'."""
        super().__init__(sites, setup)
        # What is being recorded of the current forward pass, if anything is.
        self.step: Step | None = None
        self._layout: list[Entry] = []
        self._model: dict[str, object] | None = None
        self._owners: dict[int, Request] = {}
        self._pages: dict[Request, list[int]] = {}
        self._has_dropped = False
        largest = of_largest_stage(sites, setup.stage.most_layers)
        page_bytes = page_bytes or row_bytes(largest, self.world)
        self._tensors = TensorFile(setup.folder / f"rank-{setup.rank}.bin", page_bytes)
        header_bytes = self._journal.size()
        self.budget = Budget(capacity(setup.limits, largest, setup.world, header_bytes, page_bytes))

    def share(self) -> float:
        """How much of its limits the recording takes, at most."""
        held = self.budget.used / max(1, self.budget.capacity)
        size = self._setup.world * (self._tensors.size() + self._journal.size())
        return min(1.0, max(held, self._setup.limits.share(0, size)))

    def keeps_rows(self, site_index: int) -> bool:
        """All ranks have the same input at a site, so they take turns to store it whole."""
        return site_index % self.world == self.rank

    def _abandon_step(self) -> None:
        if self.step is not None:
            for segment, block in zip(self.step.segments, self.step.blocks, strict=True):
                segment.request.cut()
                self._tensors.release(block.pages)
        self.step, self.is_in_step = None, False

    def _held(self) -> Iterable[Request]:
        return self.budget.held

    def enter(self, request: Request) -> None:
        if not (request.is_held or request.is_cut or self.lost):
            self._spend({request: 1})

    def _spend(self, wanted: dict[Request, int]) -> None:
        if self.budget.has_room(sum(wanted.values())):
            self.budget.spend(wanted)
        else:
            kept = kept_requests(self._setup.folder)
            for request in self.budget.held if kept else ():
                request.has_asked |= request.name in kept
            with self._tensors.unless_being_read() as may_drop:
                self._drop(self.budget.spend(wanted, may_drop))
        new = [request for request, count in wanted.items() if count and not request.is_held]
        lines = []
        for request in new:
            request.is_held = True
            lines.append(line("request", request.record(), request))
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
        if self.lost is not None:
            return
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
            rows = set(segment.cached).union(*(rows for _, rows in segment.cached_in_layers))
            owners = {self._owners.get(row) or in_step.get(row) for row in rows}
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
            most = self._setup.limits.max_bytes // self._setup.world // self._tensors.page_bytes
            self.budget.capacity = min(self.budget.capacity, most // -(-pages // tokens))

    def add_logits(self, place_of: dict[int, int], logits: torch.Tensor, whole: bool) -> None:
        """Ends the step. `place_of` maps rows of the batch to rows of `logits`, and `whole` is
        whether those cover the vocabulary."""
        step = self.step
        if step is not None and (kept := step.begin_logits(place_of, logits)) is not None:
            shard = self.shards.get(HEAD, {})
            first, width = shard.get("first"), shard.get("width", kept.shape[1])
            if self._setup.cache is not None:
                step.add_top_logits(*top_of_shard(kept, shard, self.rank, whole))
            elif not whole:
                step.add_sketches(HEAD, "partial", kept[:, :width])
            else:
                if first is not None and 0 < width < kept.shape[1]:
                    step.add_sketches(HEAD, "partial", kept[:, first : first + width])
                step.add_sketches(HEAD, "result", kept)
                step.add_top_logits(*kept.topk(min(TOP_LOGITS, kept.shape[1])))
        # The logits were not copied, and the sampler will change them.
        self.end_step()

    def close(self, interrupted: bool = False) -> None:
        """Seals the journal. A step that was `interrupted` is left out of it."""
        if not (self._closed or interrupted):
            self.guarded(self.end_step)()
        self.step = None
        super().close(interrupted)
        self._tensors.file.close()


def is_of_logits(entry: Entry) -> bool:
    return entry.module == HEAD and entry.tensor not in ("residual", "input")
