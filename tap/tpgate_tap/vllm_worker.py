"""Attaches to one worker of vLLM, under either of its model runners, and follows its steps."""

import multiprocessing.util
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import vllm
from torch import Tensor

from . import process
from .patch import Patches
from .recording import Setup
from .retention import Retention
from .sites import Sites
from .vllm_requests import Engine

Original = Callable[..., Any]
KILL_WAIT_SECONDS = 1
HANDED_OVER = ("hidden_states", "residual")
WARM_UP_ID = re.compile(r"_warmup_\d+_")


@dataclass
class Batch:
    """One step's input, with tensors on the device. `edges` divide its rows among the requests."""

    ids: list[str]
    edges: list[int]
    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor


def accepted(tokens: Tensor, counts: Tensor | list[int]) -> list[list[int]]:
    """The tokens that were sampled for each request. A rejected draft is -1."""
    lengths = counts.tolist() if isinstance(counts, Tensor) else counts
    rows = zip(tokens.tolist(), lengths, strict=False)
    return [[token for token in row[:length] if token >= 0] for row, length in rows]


class WorkerTap:
    """Its subclasses record what it shows them. It calls them only in steps of real requests."""

    def __init__(
        self, worker: Any, sites: Sites, setup: Setup, retention: Retention, first: int
    ) -> None:
        """Its first recording is number `first` in the folder of `retention`."""
        self.setup, self.retention = setup, retention
        self._first, self._config, self._runner = first, worker.vllm_config, worker.model_runner
        self._model, self._device, self._sites = worker.get_model(), worker.device, sites
        self._warming_up = self._in_real_step = self._in_engine = False
        self._batch: Batch | None = None
        self._engine = Engine.of(self._config, worker.tpgate_adapters)

        self._patches = patches = Patches()
        patches.wrap(worker, "determine_available_memory", self._leave_room)
        patches.wrap(worker, "compile_or_warm_up_model", self._warm_up)
        patches.wrap(worker, "execute_model", self._execute_model)
        patches.wrap(worker, "sample_tokens", self._run_engine)
        patches.wrap(worker, "shutdown", self._shutdown)
        if not setup.stage.is_last:
            patches.wrap(self._runner, "execute_model", self._then(self._handing_over))
        if worker.use_v2_model_runner:
            patches.wrap(self._runner, "prepare_inputs", self._then(self._prepared_v2))
            patches.wrap(self._runner, "sample", self._then(self._sampled_v2))
            if sharder := getattr(self._runner, "batch_sharder", None):
                patches.wrap(sharder, "shard_sampler_inputs", self._then(self._sharded))
        else:
            patches.wrap(self._runner, "_prepare_inputs", self._then(self._prepared_v1))
            patches.wrap(self._runner, "_sample", self._then(self._sampled_v1))
        process.register(self._finish, eager=False)
        # A child of multiprocessing ends without running what is registered with atexit.
        multiprocessing.util.Finalize(None, self._finish, (None, False), exitpriority=0)

    def is_recording(self) -> bool:
        raise NotImplementedError

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        """Wraps the tap's own code, so that no error in it reaches the engine."""
        raise NotImplementedError

    def stop(self, kind: str, why: str) -> None:
        """Records nothing more. `kind` is the record that gives the reason, which fails the run."""
        raise NotImplementedError

    def engine_raised(self, error: BaseException) -> None:
        raise NotImplementedError

    def device_bytes(self) -> int:
        """An upper bound on what the tap allocates on a GPU."""
        raise NotImplementedError

    def next_number(self) -> int:
        """The number of the first recording after its own, which is the same on all ranks."""
        return self._first + 1

    def ready(self) -> None:
        """The engine has its KV cache and has warmed up."""

    def scheduled(self, output: Any) -> None:
        raise NotImplementedError

    def begin_step(self, batch: Batch) -> None:
        raise NotImplementedError

    def forward_returned(self) -> None:
        """The model has run, and `execute_model` is about to return."""

    def add_hand_over(self, tensors: list[Tensor]) -> None:
        """The rank is about to send these to the next stage of a pipeline."""

    def add_logits(self, batch: Batch, logits: Tensor, whole: bool) -> None:
        """`whole` is whether they cover the vocabulary. The sampler goes on to change them."""
        raise NotImplementedError

    def add_sampled(self, batch: Batch, tokens: Tensor, counts: Tensor | list[int]) -> None:
        """The last two are the arguments of `accepted`."""
        raise NotImplementedError

    def end_step(self) -> None:
        raise NotImplementedError

    def seal(self, interrupted: bool) -> None:
        raise NotImplementedError

    def _then(self, see: Callable[..., None]) -> Callable[..., Any]:
        """Shows `see` a method's result and its arguments, in a step that is being recorded."""

        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._in_real_step and self.is_recording():
                self.guarded(see)(result, *args, *kwargs.values())
            return result

        return around

    def _handing_over(self, sent: Any, *_: Any) -> None:
        """A stage's step ends before the next stage has its result, and so before any answer."""
        if self._batch is not None:
            self.add_hand_over([sent.tensors[it] for it in HANDED_OVER if it in sent.tensors])
            self.forward_returned()
            self.end_step()

    def _leave_room(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """vLLM gives its KV cache all the memory that is left in a trial run without the tap."""
        available = original(*args, **kwargs)
        if self._config.cache_config.kv_cache_memory_bytes:
            return available
        # A small cache must not be halved for the tap, which stops by itself if it finds no memory.
        return available - min(self.device_bytes(), available // 4)

    def _warm_up(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._warming_up = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._warming_up = False
        self.ready()
        return result

    def _execute_model(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self.guarded(self.end_step)()
        self._in_real_step, self._batch = False, None
        self.guarded(self._schedule)([*args, *kwargs.values()][0])
        output = self._run_engine(original, *args, **kwargs)
        if self._in_real_step and self.is_recording():
            if self._batch is None:
                self.stop("runtime", f"vLLM {vllm.__version__} ran a step past the tap's hooks")
            else:
                self.guarded(self.forward_returned)()
        # With an output, no call of `sample_tokens` follows.
        if output is not None:
            self.guarded(self.end_step)()
        return output

    def _schedule(self, output: Any) -> None:
        # On a GPU, the V2 runner warms up with made-up requests that come this way.
        is_warm_up = self._warming_up or any(map(WARM_UP_ID.fullmatch, output.num_scheduled_tokens))
        if self.is_recording() and not is_warm_up:
            self._in_real_step = output.total_num_scheduled_tokens > 0
            self.scheduled(output)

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
            self.engine_raised(error)
            raise
        finally:
            patches.remove()
        self._in_engine = False
        return result

    def _prepared_v1(self, prepared: Any, output: Any, *_: Any) -> None:
        runner, ids = self._runner, list(self._runner.input_batch.req_ids)
        edges = [0, *accumulate(output.num_scheduled_tokens[it] for it in ids)]
        tokens, positions = runner.input_ids.gpu[: edges[-1]], runner.positions[: edges[-1]]
        self._batch = Batch(ids, edges, tokens, positions, prepared[0])
        self.begin_step(self._batch)

    def _prepared_v2(self, batch: Any, *_: Any) -> None:
        ids, edges = list(batch.req_ids), self._edges_v2(batch)[: len(batch.req_ids) + 1].tolist()
        self._batch = Batch(ids, edges, batch.input_ids, batch.positions, batch.logits_indices)
        self.begin_step(self._batch)

    def _edges_v2(self, batch: Any) -> Any:
        return batch.query_start_loc

    def _sharded(self, sharded: Any, *_: Any) -> None:
        """Each rank samples some of the requests, so the logits come in another order."""
        if self._batch is not None:
            self._batch.logit_rows = sharded[1]

    def _whole_logits(self, logits: Tensor | None, *_: Any) -> None:
        self._see_logits(logits, whole=True)

    def _own_logits(self, logits: Tensor | None, *_: Any) -> None:
        self._see_logits(logits, whole=False)

    def _see_logits(self, logits: Tensor | None, whole: bool) -> None:
        if self._batch and logits is not None and len(logits) == len(self._batch.logit_rows):
            self.add_logits(self._batch, logits, whole)

    def _sampled_v1(self, output: Any, *_: Any) -> None:
        tokens = output.sampled_token_ids
        discarded = self._runner.discard_request_mask.np[: len(tokens)].tolist()
        if self._batch is not None:
            self.add_sampled(
                self._batch, tokens, [0 if it else tokens.shape[1] for it in discarded]
            )

    def _sampled_v2(self, sampled: Any, *_: Any) -> None:
        if self._batch is not None:
            self.add_sampled(self._batch, sampled[0].sampled_token_ids, sampled[1])

    def _shutdown(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self.close()
        return original(*args, **kwargs)

    def close(self) -> None:
        """Seals the journal and takes the tap off the worker."""
        self._finish(None, False)
        self._patches.remove()

    def _finish(self, error: BaseException | None, signalled: bool) -> None:
        process.unregister(self._finish)
        # vLLM turns SIGTERM into SystemExit, wherever the worker is at that moment.
        self.seal(signalled or self._in_engine)
