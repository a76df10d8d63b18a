"""Records every site of a worker of vLLM that runs in eager mode."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group

from . import crash
from .hooks import Hooks
from .recorder import Recorder
from .recording import Setup
from .retention import Retention
from .sites import Sites
from .sizes import device_bytes
from .vllm_requests import Requests
from .vllm_setup import arithmetic_of, most_logits
from .vllm_worker import Batch, Original, WorkerTap, accepted


class EagerTap(WorkerTap):
    def __init__(
        self, worker: Any, sites: Sites, setup: Setup, retention: Retention, first: int
    ) -> None:
        self._recorder = recorder = Recorder(sites, setup)
        # Partials alone let `diff` compare two runs in which one's shards divide the other's.
        self._hooks = Hooks(sites, recorder, pieces=recorder.world == 1)
        self._requests: Requests | None = None
        self._arithmetic: dict[str, object] = {}
        self._positions: list[int] = []
        self._end_crash_watch = crash.watch(setup.folder / f"rank-{setup.rank}.crash")
        super().__init__(worker, sites, setup, retention, first)
        self._patches.wrap(get_tp_group(), "all_reduce", self._all_reduce)

    def is_recording(self) -> bool:
        return self._recorder.recording

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        return self._recorder.guarded(function)

    def stop(self, kind: str, why: str) -> None:
        self._recorder.stop(kind, why)

    def engine_raised(self, error: BaseException) -> None:
        self._recorder.engine_raised("a step", error)

    def device_bytes(self) -> int:
        most = self._config.scheduler_config.max_num_batched_tokens
        tokens = min(most, self._recorder.budget.capacity)
        return device_bytes(self._sites, tokens, most_logits(self._config, tokens))

    def scheduled(self, output: Any) -> None:
        if self._requests is None:
            self._requests = Requests(
                self._recorder, self._engine, self._config, self._runner.kv_cache_config
            )
            self._arithmetic = arithmetic_of(self._config, self._runner, self._device)
        self._requests.schedule(output)

    def _all_reduce(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        see_result = self._hooks.reducing(args[0] if args else kwargs["input_"])
        result = original(*args, **kwargs)
        if see_result is not None:
            see_result(result)
        return result

    def begin_step(self, batch: Batch) -> None:
        assert self._requests is not None
        self._positions, tokens = batch.positions.tolist(), batch.tokens.tolist()
        segments = self._requests.segments(batch.ids, batch.edges, tokens, self._positions)
        self._recorder.begin_step(segments, len(tokens), self._arithmetic)
        self.retention.make_room(self._recorder.share())

    def add_hand_over(self, tensors: list[Tensor]) -> None:
        self._hooks.close_block()
        if (step := self._recorder.step) is not None:
            self._hooks.add_hand_over(step, self._sites.blocks[-1], tensors)

    def add_logits(self, batch: Batch, logits: Tensor, whole: bool) -> None:
        """This ends the step. Only the first rank answers, and the others may be killed while they
        still sample."""
        self._hooks.close_block()
        places = {row: place for place, row in enumerate(batch.logit_rows.tolist())}
        self._recorder.add_logits(places, logits, whole)

    def add_sampled(self, batch: Batch, tokens: Tensor, counts: Tensor | list[int]) -> None:
        self.end_step()
        first_rows, sampled = dict[int, int](), accepted(tokens, counts)
        for row in sorted(batch.logit_rows.tolist()):
            first_rows.setdefault(bisect_right(batch.edges, row) - 1, row)
        for at, row in first_rows.items():
            if self._requests is not None and self._recorder.recording:
                self._requests.sampled(batch.ids[at], self._positions[row] + 1, sampled[at])

    def end_step(self) -> None:
        self._hooks.close_block()
        self._recorder.end_step()
        if self._requests is not None and self._batch is not None:
            self._requests.end_step(self._batch.ids)

    def close(self) -> None:
        super().close()
        self._hooks.remove()

    def seal(self, interrupted: bool) -> None:
        self._end_crash_watch()
        self._recorder.close(interrupted or self._recorder.is_in_step)
