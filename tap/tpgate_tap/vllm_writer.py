"""Writes the recordings of a compiled engine, on a thread of its own, from the host's copies."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from .cache_recording import Bytes, CacheRecording, bytes_of
from .folder import create_private
from .recording import Recording, Setup, is_disk_full, log_own_error
from .request import Segment
from .retention import DROPPED, Closed, Retention, path_of
from .sites import Sites
from .step import Entry
from .vllm_admission import Followed, Hit, Part
from .vllm_blocks import Blocks, Slots
from .vllm_requests import Engine, Live

TOO_SLOW = "its writer could not keep up"


@dataclass
class Copied:
    """One request's share of a step."""

    followed: Followed
    blocks: Blocks
    # Its place in the batch, its rows there, and the first of them among those that were copied.
    index: int
    rows: range
    first_copied: int
    hit: Hit | None
    # At a hit, the checksums of the rows that the recording has, and the other rows themselves.
    checksums: Tensor | None = None
    loaded: Tensor | None = None


@dataclass
class CopiedStep:
    """`requests` are in the order in which they were scheduled, so a block's filler comes before a
    request that hits it. The cache and the hidden states have only their rows."""

    requests: list[Copied]
    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor | None = None
    cache: Tensor | None = None
    hidden: Tensor | None = None
    # The ids of the largest logits, and those logits.
    top: list[Tensor] = field(default_factory=list)
    # It gives the tokens that were sampled for each request of the batch.
    sampled: Callable[[], list[list[int]]] | None = None

    @cached_property
    def by_token(self) -> list[Bytes]:
        return [bytes_of(it) for it in (self.cache, self.hidden) if it is not None]

    @cached_property
    def by_logit_row(self) -> list[Bytes]:
        return [bytes_of(it) for it in self.top]


@dataclass
class Sequence:
    live: Live
    tokens: list[int]
    # The row that holds each position.
    rows: list[int] = field(default_factory=list)


@dataclass
class Counts:
    """The engine's thread keeps these, for all the recordings of one start."""

    requests: int = 0
    dropped: int = 0


class Writer:
    """`layouts` are those of a step and of a cached prefix, and `model` is the journal's."""

    def __init__(
        self,
        sites: Sites,
        setup: Setup,
        model: dict[str, object],
        layouts: tuple[list[Entry], list[Entry]],
        engine: Engine,
        slots: Slots,
        retention: Retention,
    ) -> None:
        self._sites, self._setup, self._model, self._layouts = sites, setup, model, layouts
        self._engine, self._slots, self._retention = engine, slots, retention
        self.counts, self._dropped = Counts(), 0
        self.has_failed = False
        self._open: dict[Part, CacheRecording] = {}
        # The newest recording has the counts, so it stays open until there is a newer one.
        self._newest: CacheRecording | None = None
        self._sequences: dict[Followed, Sequence] = {}

    def run(self, job: Callable[[], None]) -> None:
        """Does a job and writes its records. An error ends all recording, and fails the audit."""
        try:
            job()
            for recording in self._recordings():
                recording.served.requests = self.counts.requests
                recording.served.dropped = self.counts.dropped + self._dropped
                recording.guarded(recording.flush)()
            for part, recording in self._open.items():
                if part.lost and not recording.lost:
                    recording.lose(part.lost)
        except Exception as error:
            self.stop("runtime", log_own_error(error))
        for part, recording in self._open.items():
            part.lost = part.lost or recording.lost
            self.has_failed |= not (recording.recording or recording.lost)

    def _recordings(self) -> list[CacheRecording]:
        newest = [self._newest] if self._newest else []
        return list(dict.fromkeys([*self._open.values(), *newest]))

    def stop(self, kind: str, why: str) -> None:
        self.has_failed = True
        self.on_newest(lambda recording: recording.stop(kind, why))

    def on_newest(self, action: Callable[[Recording], None]) -> None:
        if self._newest is not None:
            action(self._newest)

    def make_room(self, share: float) -> None:
        self._retention.make_room(share)

    def open(self, part: Part) -> None:
        folder = path_of(self._retention.folder, part.number)
        try:
            recording = CacheRecording(
                self._sites, replace(self._setup, folder=folder), self._model
            )
        except OSError as error:
            # Ranks that are further ahead may have deleted the recording already.
            is_late = isinstance(error, FileNotFoundError | FileExistsError) and not folder.exists()
            if self._newest is None or not (is_late or is_disk_full(error)):
                raise
            part.lost = TOO_SLOW if is_late else "the disk is full"
            with suppress(OSError):
                create_private(folder / DROPPED).close()
            return
        if self._newest is not None and self._newest not in self._open.values():
            self._newest.close()
        self._open[part] = self._newest = recording

    def close(self, part: Part, share: float) -> None:
        recording = self._open.pop(part, None)
        if recording is not None and part.lost:
            recording.lose(part.lost)
        if recording is not None and recording is not self._newest:
            recording.close()
        self._retention.add(Closed(part.number, share, part.has_asked))
        self._sequences = {at: it for at, it in self._sequences.items() if at.part is not part}

    def close_all(self, interrupted: bool) -> None:
        for recording in self._recordings():
            recording.close(interrupted)

    def _recording(self, followed: Followed) -> CacheRecording | None:
        recording = self._open.get(followed.part)
        return recording if recording and recording.recording and not recording.lost else None

    def admit(self, followed: Followed) -> None:
        if recording := self._recording(followed):
            live = Live(recording, followed.data, self._engine, followed.adapter)
            live.request.arrived = followed.arrived
            recording.enter(live.request)
            self._sequences[followed] = Sequence(live, list(live.request.prompt or ()))

    def finish(self, followed: Followed, checksums: Tensor | None, is_cut: bool) -> None:
        """`checksums` are those of its blocks, as they were when the engine let go of them."""
        sequence, recording = self._sequences.pop(followed, None), self._recording(followed)
        if sequence is None or recording is None:
            self._dropped += 1
            return
        if is_cut:
            sequence.live.request.cut()
        elif checksums is not None:
            # The last token was never fed, and the rows after it are of drafts that were rejected.
            rows = sequence.rows[: min(len(sequence.tokens) - 1, checksums.shape[1])]
            recording.reread(sequence.live.request, rows, checksums, at_hit=False)
        sequence.live.finish()

    def step(self, step: CopiedStep) -> None:
        tokens, positions = step.tokens.tolist(), step.positions.tolist()
        logit_rows = [] if step.logit_rows is None else step.logit_rows.tolist()
        places = {row: place for place, row in enumerate(logit_rows)}
        sampled = step.sampled() if step.sampled else None
        for own in step.requests:
            recording, sequence = self._recording(own.followed), self._sequences.get(own.followed)
            if recording is None or sequence is None or sequence.live.request.is_cut:
                continue
            with_logits = [row for row in own.rows if row in places]
            add = recording.guarded(self._add)
            add(recording, sequence, own, step, (tokens, positions), places)
            if sampled is not None and with_logits:
                start = positions[with_logits[0]] + 1
                if kept := sequence.live.sampled(start, sampled[own.index]):
                    sequence.tokens[start:] = kept

    def _add(
        self,
        recording: CacheRecording,
        sequence: Sequence,
        own: Copied,
        step: CopiedStep,
        batch: tuple[list[int], list[int]],
        places: dict[int, int],
    ) -> None:
        request, cached, others = (
            sequence.live.request,
            list[int](),
            list[tuple[list[int], list[int]]](),
        )
        if own.hit is not None:
            cached, others = self._slots.prefix(own.blocks, own.hit.recorded, [])
            sequence.rows = cached
            if own.checksums is not None:
                recording.reread(request, cached, own.checksums, at_hit=True)
            if own.loaded is not None:
                tokens = sequence.tokens[own.hit.recorded : own.hit.length]
                first_row = recording.served.tokens
                prefix = Segment(request, len(cached), tokens, [], first_row, cached, loaded=True)
                prefix.has_gaps, prefix.cached_in_layers = own.hit.has_gaps, others
                recording.add(prefix, self._layouts[1], self._by_tensor(bytes_of(own.loaded)), [])
                self._note(sequence, own, prefix)
                cached, others = [], []
        segment = sequence.live.segment(*batch, own.rows, recording.served.tokens)
        if request.is_cut or not segment.tokens or step.cache is None:
            return
        segment.cached, segment.cached_in_layers = cached, others
        copied = slice(own.first_copied, own.first_copied + len(segment.tokens))
        logit_rows = [at for at, row in enumerate(segment.batch_rows) if row in places]
        among_logits = [places[segment.batch_rows[at]] for at in logit_rows]
        cache, *hidden = (it[..., copied, :] for it in step.by_token)
        tensors = self._by_tensor(cache) + hidden
        tensors += [it.take(among_logits, axis=0) for it in step.by_logit_row]
        recording.add(segment, self._layouts[0], tensors, logit_rows)
        self._note(sequence, own, segment)

    def _by_tensor(self, cache: Bytes) -> list[Bytes]:
        """The journal has each layer's keys and then its values, even if they lie side by side."""
        if cache.shape[1] == 2:
            return [cache]
        keys, values = (it.width for it in self._layouts[1][:2])
        cut = cache.shape[3] * keys // (keys + values)
        return [it for layer in cache[:, 0] for it in (layer[:, :cut], layer[:, cut:])]

    def _note(self, sequence: Sequence, own: Copied, segment: Segment) -> None:
        rows = range(segment.first_row, segment.first_row + len(segment.tokens))
        sequence.rows[segment.start :] = rows
        self._slots.store(own.blocks, segment)
