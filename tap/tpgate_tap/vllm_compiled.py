"""Records the KV cache of a worker of vLLM that is compiled, and adds nothing to its graphs.

The engine's thread only queues copies. Whatever needs their values happens in `vllm_writer`.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import crash, sizes
from .background import Background, BufferFull, to_device
from .cache_recording import layout_of
from .folder import write_unrecorded
from .paged_cache import SLAB_ELEMENTS
from .recording import Setup, log, log_own_error
from .retention import Retention, path_of
from .sites import HEAD, Sites
from .sketch import TOP_LOGITS
from .step import top_of_shard
from .vllm_admission import Admission, Changes, Followed, Sizes
from .vllm_blocks import Slots
from .vllm_cache import EngineCache, cache_layer, cache_widths
from .vllm_plugin import Unrecordable, announce_unrecorded
from .vllm_setup import arithmetic_of, experts_of, most_logits
from .vllm_worker import Batch, WorkerTap, accepted
from .vllm_writer import TOO_SLOW, Copied, CopiedStep, Writer

# The buffer holds this many of the engine's largest steps, within these sizes.
BUFFER_STEPS, BUFFER_BYTES = 4, (128 << 20, 2 << 30)
# When the engine ends, the writer has this long to finish.
CLOSING_SECONDS = 10


class CompiledTap(WorkerTap):
    def __init__(
        self, worker: Any, sites: Sites, setup: Setup, retention: Retention, first: int
    ) -> None:
        self._shard = sites.shards().get(HEAD, {})
        # All ranks of the last stage have the same last hidden states, so one of them stores those.
        self._keeps_hidden = setup.stage.is_last and setup.stage_rank == 0
        self._is_started = self._has_stopped = False
        self._changes = Changes()
        self._step: CopiedStep | None = None
        self._end_crash_watch: Callable[[], None] = lambda: None
        super().__init__(worker, sites, setup, retention, first)

    def ready(self) -> None:
        if self._is_started:
            return
        try:
            self._start()
        except Exception as error:
            is_known = isinstance(error, Unrecordable | OSError)
            why = str(error) if is_known else f"the tap met {type(error).__name__}: {error}"
            announce_unrecorded(why, partial(write_unrecorded, self.setup.folder))

    def _start(self) -> None:
        sites, setup, config = self._sites, self.setup, self._config
        self._cache = cache = EngineCache(sites, self._runner)
        paged, hidden = cache.paged, sizes.shape(sites)[1]
        largest = sizes.of_largest_stage(sites, setup.stage.most_layers)
        row_bytes = sizes.cache_row_bytes(largest, paged.widths)
        largest_step = row_bytes * config.scheduler_config.max_num_batched_tokens
        buffer = min(max(BUFFER_STEPS * largest_step, BUFFER_BYTES[0]), BUFFER_BYTES[1])
        # The stages must all count alike, although each has other shards.
        header = (
            len(json.dumps([setup.checkpoint, setup.config])) + 128 * len(largest.blocks) + 2048
        )
        token = setup.world * (row_bytes + sizes.JOURNAL_BYTES_PER_TOKEN)
        fixed = setup.world * sizes.fixed_bytes(largest, header)
        upper = Sizes(fixed, token, setup.world, longest_prefix=buffer // 2 // row_bytes)
        has_connector = config.kv_transfer_config is not None
        self._admission = Admission(
            self._engine,
            setup.limits,
            upper,
            self._first,
            cache.groups,
            cache.block_size,
            has_connector,
        )
        top = min(TOP_LOGITS, self._shard.get("width", TOP_LOGITS))
        of_step, of_prefix = (
            layout_of(sites, paged.widths, width, top, paged.dtype) for width in (hidden, 0)
        )
        self._writer = Writer(
            sites,
            replace(
                setup, cache={"experts": experts_of(config), "context_ranks": cache.context.ranks}
            ),
            arithmetic_of(config, self._runner, self._device),
            (of_step if self._keeps_hidden else of_prefix, of_prefix),
            self._engine,
            Slots(self._runner.kv_cache_config, cache.groups, cache.block_size, False),
            self.retention,
        )
        self._background = Background(buffer, self._device)
        self._writer.make_room(self._admission.share(self._admission.open))
        self._writer.open(self._admission.open[0])
        self._watch_for_crash(self._first)
        self._is_started = True

    def _watch_for_crash(self, number: int) -> None:
        self._end_crash_watch()
        folder = path_of(self.retention.folder, number)
        self._end_crash_watch = crash.watch(folder / f"rank-{self.setup.rank}.crash")

    def next_number(self) -> int:
        return (self._admission.open[-1].number if self._is_started else self._first) + 1

    def is_recording(self) -> bool:
        return self._is_started and not (self._has_stopped or self._writer.has_failed)

    def _submit(self, job: Callable[..., None], *args: Any) -> None:
        self._background.submit(partial(self._writer.run, partial(job, *args)))

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            try:
                function(*args)
            except BufferFull:
                self._lose_open_recordings()
            except Exception as error:
                self.stop("runtime", log_own_error(error))

        return call

    def _lose_open_recordings(self) -> None:
        """They take nothing more, which lets the writer catch up before the next one opens."""
        for part in self._admission.open:
            part.lost = part.lost or TOO_SLOW
        self._changes, self._step = Changes(), None
        self._submit(lambda: None)

    def stop(self, kind: str, why: str) -> None:
        if self.is_recording():
            self._has_stopped, self._step = True, None
            self._submit(self._writer.stop, kind, why)

    def engine_raised(self, error: BaseException) -> None:
        if self._is_started:
            self._step = None
            self._submit(self._writer.on_newest, lambda it: it.engine_raised("a step", error))
            self._background.wait(CLOSING_SECONDS)

    def device_bytes(self) -> int:
        config, tokens = self._config, self._config.scheduler_config.max_num_batched_tokens
        layers = [cache_layer(it.module) for it in self._sites.attention()]
        widths = cache_widths(layers[0]) if layers and layers[0] is not None else (0, 0)
        # A step's rows may still be on their way to the host while the next step's are gathered.
        rows = 2 * tokens * sizes.cache_row_bytes(self._sites, widths)
        return int(
            rows + 12 * SLAB_ELEMENTS + 4 * most_logits(config, tokens) // self.setup.stage_world
        )

    def scheduled(self, output: Any) -> None:
        admission, writer = self._admission, self._writer
        self._changes = changes = admission.schedule(output)
        writer.counts.requests = admission.requests
        jobs = self._finish_requests(changes.finished)
        jobs += [partial(writer.close, it, admission.share([it])) for it in changes.closed]
        if changes.opened or any(not it.part.lost for it, _ in changes.scheduled.values()):
            jobs.append(partial(writer.make_room, admission.share(admission.open)))
        jobs += [partial(writer.open, it) for it in changes.opened]
        jobs += [partial(self._moved_on, it.number) for it in changes.opened[-1:]]
        jobs += [partial(writer.admit, it) for it in changes.admitted if not it.part.lost]
        # An idle writer is woken all the same, so that the journal counts the other requests.
        is_counted = output.scheduled_new_reqs or output.finished_req_ids
        if jobs or (is_counted and self._background.is_idle()):
            self._submit(run_all, jobs)

    def _moved_on(self, number: int) -> None:
        try:
            self._watch_for_crash(number)
        except OSError as error:
            log.warning("tpgate: a crash would leave no stack: %s", error)

    def _finish_requests(self, finished: list[Followed]) -> list[Callable[[], None]]:
        """Their blocks are read again now, before this step can give them to other requests."""
        cache, checksums = self._cache, {}
        whole = [
            it for it in finished if not (it.part.lost or it.is_cut) and cache.keeps(it.length)
        ]
        try:
            if whole:
                slots = torch.cat([cache.slots(it.blocks, 0, it.length) for it in whole], 1)
                each = self._checksums(slots).split([it.length for it in whole], dim=1)
                checksums = dict(zip(whole, each, strict=True))
        except BufferFull:
            for followed in whole:
                followed.part.lost = TOO_SLOW
        kept = [it for it in finished if not it.part.lost]
        self._writer.counts.dropped += len(finished) - len(kept)
        return [partial(self._writer.finish, it, checksums.get(it), it.is_cut) for it in kept]

    def _checksums(self, slots: Tensor) -> Tensor:
        paged = self._cache.paged
        shape = (paged.shape(0)[0], slots.shape[1])
        return self._background.fill(shape, torch.int32, partial(paged.checksums, slots))

    def _rows(self, slots: Tensor) -> Tensor:
        paged = self._cache.paged
        return self._background.fill(
            paged.shape(slots.shape[1]), paged.dtype, partial(paged.gather, slots)
        )

    def _edges_v2(self, batch: Any) -> Any:
        return batch.query_start_loc_np

    def begin_step(self, batch: Batch) -> None:
        place, copied, count = {name: at for at, name in enumerate(batch.ids)}, {}, 0
        wanted = [it for it in self._changes.scheduled.items() if not it[1][0].part.lost]
        for name, (followed, hit) in sorted(wanted, key=lambda it: place[it[0]]):
            rows = range(batch.edges[place[name]], batch.edges[place[name] + 1])
            copied[name] = Copied(followed, followed.blocks, place[name], rows, count, hit)
            count += len(rows)
        if copied:
            tokens, positions = map(self._background.copy, (batch.tokens, batch.positions))
            self._step = CopiedStep([copied[name] for name, _ in wanted], tokens, positions)

    def forward_returned(self) -> None:
        if (step := self._step) is None:
            return
        rows = sorted(row for own in step.requests for row in own.rows)
        kept = slice(len(rows)) if rows[-1] < len(rows) else to_device(rows, self._device)
        step.cache = self._rows(self._cache.slots_of_step(kept))
        if self._keeps_hidden:
            step.hidden = self._background.copy(
                self._runner.execute_model_state.hidden_states[kept]
            )
        # A prefix is read after the step, in which it may have been computed or loaded.
        for own in step.requests:
            if (hit := own.hit) and hit.recorded and self._cache.keeps(hit.length):
                own.checksums = self._checksums(self._cache.slots(own.blocks, 0, hit.recorded))
            if hit and hit.recorded < hit.length:
                own.loaded = self._rows(self._cache.slots(own.blocks, hit.recorded, hit.length))

    def add_logits(self, batch: Batch, logits: Tensor, whole: bool) -> None:
        if (step := self._step) is not None and not step.top:
            values, ids = top_of_shard(logits, self._shard, self.setup.stage_rank, whole)
            fill, shape = self._background.fill, tuple(ids.shape)
            step.logit_rows = self._background.copy(batch.logit_rows)
            step.top = [
                fill(shape, torch.int32, lambda out: out.copy_(ids)),
                fill(shape, torch.float32, lambda out: out.copy_(values)),
            ]

    def add_sampled(self, batch: Batch, tokens: Tensor, counts: Tensor | list[int]) -> None:
        if self._step is not None:
            copy = self._background.copy
            own = copy(counts) if isinstance(counts, Tensor) else counts
            self._step.sampled = partial(accepted, copy(tokens), own)
        self.end_step()

    def end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None and step.cache is not None:
            self._submit(self._writer.step, step)

    def seal(self, interrupted: bool) -> None:
        if not self._is_started:
            return
        if not interrupted:
            self.guarded(self.end_step)()
        # An engine in its caller's process says that a request has ended only with the next one.
        jobs = [
            partial(self._writer.finish, it, None, it.is_cut) for it in self._admission.running()
        ]
        self._submit(run_all, [*jobs, partial(self._writer.close_all, interrupted)])
        self._background.wait(CLOSING_SECONDS)
        self._is_started = False
        self._end_crash_watch()


def run_all(jobs: list[Callable[[], None]]) -> None:
    for job in jobs:
        job()
