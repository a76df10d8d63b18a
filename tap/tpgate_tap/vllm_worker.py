"""Records one worker of vLLM, under either of its model runners."""

import multiprocessing.util
import re
import time
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import vllm
from torch import Tensor
from vllm.distributed import get_tp_group

from . import crash, process
from .hooks import Hooks
from .patch import Patches
from .recorder import Recorder
from .sizes import device_bytes
from .vllm_requests import Requests
from .vllm_setup import arithmetic_of, find_sites, setup_for
from .vllm_weights import WeightWatch

Original = Callable[..., Any]
KILL_WAIT_SECONDS = 1
WARM_UP_ID = re.compile(r"_warmup_\d+_")


class WorkerTap:
    def __init__(self, worker: Any, folder: Path) -> None:
        self._sites = found = find_sites(worker)
        self._config, self._runner = worker.vllm_config, worker.model_runner
        is_v2, self._model = worker.use_v2_model_runner, worker.get_model()
        setup, self._device = setup_for(worker, folder), worker.device
        self._recorder = recorder = Recorder(found, setup)
        # Partials alone let `diff` compare two runs in which one's shards divide the other's.
        self._hooks = Hooks(found, recorder, pieces=recorder.world == 1)
        self._requests: Requests | None = None
        self._arithmetic: dict[str, object] = {}
        self._warming_up = self._in_real_step = self._in_engine = False
        # The batch: its requests, where their rows begin, its positions and its rows with logits.
        self._ids: list[str] = []
        self._edges: list[int] = []
        self._positions: list[int] = []
        self._logit_rows: list[int] = []

        self._patches = patches = Patches()
        WeightWatch(worker, recorder, setup.checkpoint, patches)
        patches.wrap(worker, "determine_available_memory", self._leave_room)
        patches.wrap(worker, "compile_or_warm_up_model", self._warm_up)
        patches.wrap(worker, "execute_model", self._execute_model)
        patches.wrap(worker, "sample_tokens", self._run_engine)
        patches.wrap(worker, "shutdown", self._shutdown)
        patches.wrap(get_tp_group(), "all_reduce", self._all_reduce)
        if is_v2:
            patches.wrap(self._runner, "prepare_inputs", self._then(self._prepared_v2))
            patches.wrap(self._runner, "sample", self._then(self._sampled_v2))
            if sharder := getattr(self._runner, "batch_sharder", None):
                patches.wrap(sharder, "shard_sampler_inputs", self._then(self._sharded))
        else:
            patches.wrap(self._runner, "_prepare_inputs", self._then(self._prepared_v1))
            patches.wrap(self._runner, "_sample", self._then(self._sampled_v1))
        self._end_crash_watch = crash.watch(setup.folder / f"rank-{setup.rank}.crash")
        process.register(self._finish, eager=False)
        # A child of multiprocessing ends without running what is registered with atexit.
        multiprocessing.util.Finalize(None, self._finish, (None, False), exitpriority=0)

    def _then(self, see: Callable[..., None]) -> Callable[..., Any]:
        """Shows `see` a method's result and its arguments, in a step that is being recorded."""
        guarded = self._recorder.guarded(see)

        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._in_real_step and self._recorder.recording:
                guarded(result, *args, *kwargs.values())
            return result

        return around

    def _leave_room(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """vLLM gives its KV cache all the memory that is left in a trial run without the tap."""
        available = original(*args, **kwargs)
        if self._config.cache_config.kv_cache_memory_bytes:
            return available
        scheduler, most = self._config.scheduler_config, self._recorder.budget.capacity
        tokens = min(scheduler.max_num_batched_tokens, most)
        drafts = getattr(self._config.speculative_config, "num_speculative_tokens", 0)
        logit_rows = min(scheduler.max_num_seqs * (1 + drafts), tokens)
        logits = logit_rows * self._config.model_config.get_vocab_size()
        # A small cache must not be halved for the tap, which stops by itself if it finds no memory.
        return available - min(device_bytes(self._sites, tokens, logits), available // 4)

    def _warm_up(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._warming_up = True
        try:
            return original(*args, **kwargs)
        finally:
            self._warming_up = False

    def _execute_model(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._recorder.guarded(self._end_step)()
        self._in_real_step, self._ids = False, []
        self._recorder.guarded(self._schedule)([*args, *kwargs.values()][0])
        output = self._run_engine(original, *args, **kwargs)
        if self._in_real_step and self._recorder.recording and not self._ids:
            self._recorder.stop(
                "runtime", f"vLLM {vllm.__version__} ran a step past the tap's hooks"
            )
        # With an output, no call of `sample_tokens` follows.
        if output is not None:
            self._recorder.guarded(self._end_step)()
        return output

    def _schedule(self, output: Any) -> None:
        # On a GPU, the V2 runner warms up with made-up requests that come this way.
        is_warm_up = self._warming_up or any(map(WARM_UP_ID.fullmatch, output.num_scheduled_tokens))
        if is_warm_up or not self._recorder.recording:
            return
        if self._requests is None:
            self._requests = Requests(self._recorder, self._config, self._runner.kv_cache_config)
            self._arithmetic = arithmetic_of(self._config, self._runner, self._device)
        self._in_real_step = output.total_num_scheduled_tokens > 0
        self._requests.schedule(output)

    def _run_engine(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        # These are wrapped anew each time, so that the tap sees the logits after any other wrapper.
        patches = Patches()
        for name, whole in [("compute_logits", True), ("compute_logits_local", False)]:
            if self._in_real_step and hasattr(self._model, name):
                see = self._whole_logits if whole else self._own_logits
                patches.wrap(self._model, name, self._then(see))
        self._in_engine = True
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            # If vLLM is killing its workers one by one, a lost peer is no fault of the run.
            time.sleep(KILL_WAIT_SECONDS)
            self._recorder.engine_raised("a step", error)
            raise
        finally:
            patches.remove()
        self._in_engine = False
        return result

    def _all_reduce(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        see_result = self._hooks.reducing(args[0] if args else kwargs["input_"])
        result = original(*args, **kwargs)
        if see_result is not None:
            see_result(result)
        return result

    def _prepared_v1(self, prepared: Any, output: Any, *_: Any) -> None:
        runner, ids = self._runner, list(self._runner.input_batch.req_ids)
        edges = [0, *accumulate(output.num_scheduled_tokens[it] for it in ids)]
        tokens, positions = runner.input_ids.gpu[: edges[-1]], runner.positions[: edges[-1]]
        self._begin_step(ids, edges, tokens, positions, prepared[0])

    def _prepared_v2(self, batch: Any, *_: Any) -> None:
        ids, rows = list(batch.req_ids), batch.logits_indices
        edges = batch.query_start_loc[: len(ids) + 1].tolist()
        self._begin_step(ids, edges, batch.input_ids, batch.positions, rows)

    def _begin_step(
        self, ids: list[str], edges: list[int], tokens: Tensor, positions: Tensor, logits: Tensor
    ) -> None:
        assert self._requests is not None
        self._ids, self._edges = ids, edges
        self._positions, self._logit_rows = positions.tolist(), logits.tolist()
        segments = self._requests.segments(ids, edges, tokens.tolist(), self._positions)
        self._recorder.begin_step(segments, len(tokens), self._arithmetic)

    def _sharded(self, sharded: Any, *_: Any) -> None:
        """Each rank samples some of the requests, so the logits come in another order."""
        self._logit_rows = sharded[1].tolist()

    def _whole_logits(self, logits: Tensor | None, *_: Any) -> None:
        self._add_logits(logits, whole=True)

    def _own_logits(self, logits: Tensor | None, *_: Any) -> None:
        self._add_logits(logits, whole=False)

    def _add_logits(self, logits: Tensor | None, whole: bool) -> None:
        self._hooks.close_block()
        if logits is not None and len(logits) == len(self._logit_rows):
            # This ends the step. Only the first rank answers, and the others may be killed while
            # they still sample.
            places = {row: place for place, row in enumerate(self._logit_rows)}
            self._recorder.add_logits(places, logits, whole)

    def _sampled_v1(self, output: Any, *_: Any) -> None:
        discarded = self._runner.discard_request_mask.np
        rows = enumerate(output.sampled_token_ids.tolist())
        self._sampled([[] if discarded[at] else row for at, row in rows])

    def _sampled_v2(self, sampled: Any, *_: Any) -> None:
        rows = zip(sampled[0].sampled_token_ids.tolist(), sampled[1].tolist(), strict=False)
        self._sampled([row[:count] for row, count in rows])

    def _sampled(self, tokens: list[list[int]]) -> None:
        """Ends the step. `tokens` has a list for each request, in which -1 is a rejected draft."""
        self._end_step()
        first_rows: dict[int, int] = {}
        for row in sorted(self._logit_rows):
            first_rows.setdefault(bisect_right(self._edges, row) - 1, row)
        for at, row in first_rows.items():
            if self._requests is not None and self._recorder.recording:
                accepted = [token for token in tokens[at] if token >= 0]
                self._requests.sampled(self._ids[at], self._positions[row] + 1, accepted)

    def _end_step(self) -> None:
        self._hooks.close_block()
        self._recorder.end_step()
        if self._requests is not None:
            self._requests.end_step(self._ids)

    def _shutdown(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self.close()
        return original(*args, **kwargs)

    def close(self) -> None:
        """Seals the journal and takes the tap off the worker."""
        self._finish(None, False)
        self._hooks.remove()
        self._patches.remove()

    def _finish(self, error: BaseException | None, signalled: bool) -> None:
        process.unregister(self._finish)
        self._end_crash_watch()
        # vLLM turns SIGTERM into SystemExit, wherever the worker is at that moment.
        self._recorder.close(signalled or self._in_engine or self._recorder.is_in_step)
