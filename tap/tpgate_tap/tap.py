"""`Tap`, which records transformers or a hand-written engine."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch.distributed as dist
from torch.nn import Module

from . import checkpoint, process, quantization, sites, unauditable
from . import sampling as settings
from .budget import Limits
from .cache_watch import CacheWatch, cache_widths
from .folder import write_unrecorded
from .forward import ForwardWatch, scoring_module
from .job import Job
from .recorder import Recorder
from .recording import TRACE_TOKENS, Setup, log
from .sizes import cache_row_bytes


class Tap:
    """Hooks `model` and records this rank's work into `folder`, until closed or until exit.

    Each request is a case: the first is named `case`, the next `case-2`, and so on. `diff` compares
    the positions below `tokens`. `names` maps the model's module names to a checkpoint's. `rank`
    and `world` default to those of torch.distributed. `run_id` is a name that all ranks of this run
    share and no other run has; without it, the launcher's id and the clock tell runs apart.
    `source` is the folder or hub id that the weights came from, which a model of transformers
    knows itself. The recording holds at most `max_tokens`, and `max_bytes` on all ranks together.
    With `cache_only`, it records only the KV cache, the last hidden states and the largest logits,
    and compiled code stays compiled.

    A model that cannot be audited is not recorded. The log says why, and so does the audit.
    """

    def __init__(
        self,
        model: Module,
        folder: str | os.PathLike[str],
        *,
        case: str = "prompt",
        tokens: int = TRACE_TOKENS,
        names: Mapping[str, str] | None = None,
        rank: int | None = None,
        world: int | None = None,
        run_id: str | None = None,
        source: str | os.PathLike[str] | None = None,
        max_tokens: int | None = None,
        max_bytes: int | None = None,
        cache_only: bool = False,
    ) -> None:
        joined = dist.is_available() and dist.is_initialized()
        rank = rank if rank is not None else dist.get_rank() if joined else 0
        world = world if world is not None else dist.get_world_size() if joined else 1
        if tokens < 1 or not 0 <= rank < world:
            raise ValueError("`tokens` must be at least 1, and `rank` from 0 to `world` - 1")
        if run_id is not None and not (isinstance(run_id, str) and run_id):
            raise ValueError("`run_id` must be a string that is not empty, or be left out")
        limits, config = Limits.read(max_tokens, max_bytes), getattr(model, "config", None)
        self._open: tuple[Recorder, ForwardWatch] | None = None
        try:
            found, why = sites.find(model, names or {}), unauditable.of_model(model)
            quantization.of_model(model)
            page_bytes = cache_row_bytes(found, cache_widths(model, found)) if cache_only else None
        except ValueError as error:
            why = str(error)
        if why is not None:
            log.warning("tpgate: the model runs unrecorded, and its audit will fail: %s", why)
            write_unrecorded(Path(folder), why)
            return
        if warning := unauditable.only_for_diff(config):
            log.warning("tpgate: %s", warning)
        revision = None if source else getattr(config, "_commit_hash", None)
        source = source or getattr(config, "_name_or_path", None)
        setup = Setup(
            Path(folder),
            rank,
            world,
            limits=limits,
            job=Job(run_id, rank, world, joined),
            collective=str(dist.get_backend()) if joined else "none",
            checkpoint=checkpoint.describe(str(source), revision) if source else None,
            config=checkpoint.describe_config(config),
            trace_tokens=tokens,
            scaled_logits=scoring_module(model, found.head) is not None,
            cache={} if cache_only else None,
        )
        recorder, watch = (
            Recorder(found, setup, page_bytes),
            CacheWatch if cache_only else ForwardWatch,
        )
        self._open = (recorder, watch(model, found, recorder, case))
        process.register(self._finish, eager=not cache_only)

    def begin(
        self,
        case: str,
        prompt: Iterable[int] | None = None,
        greedy: bool = False,
        sampling: Mapping[str, float] | None = None,
    ) -> None:
        """Makes the next call the start of a request, with this name.

        With `prompt`, the audit checks that all those ids are fed, and a cached prefix can be
        followed. With `greedy` too, it checks that each later token had the largest logit. With
        `sampling`, such as {"temperature": 0.8, "top_k": 20}, it checks them against that.
        """
        ids = None if prompt is None else [int(token) for token in prompt]
        chosen = settings.of_mapping(sampling) if sampling is not None else None
        chosen = {**(chosen or {}), **settings.GREEDY} if greedy else chosen
        if self._open is not None:
            sequences = self._open[1].sequences
            sequences.announced[case] = (ids, chosen)
            sequences.case, sequences.fresh = case, True

    def batch(self, cases: Iterable[str], counts: Iterable[int] | None = None) -> None:
        """Names the requests in the next call, in order. `counts` are their numbers of tokens."""
        if self._open is not None:
            given = (list(cases), None if counts is None else list(counts))
            self._open[1].sequences.next_batch = given

    def close(self) -> None:
        """Removes the hooks and seals the journal."""
        self._finish(None, False)

    def __enter__(self) -> "Tap":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error, False)

    def _finish(self, error: BaseException | None, signalled: bool) -> None:
        if self._open is None:
            return
        (recorder, watch), self._open = self._open, None
        process.unregister(self._finish)
        watch.remove()
        # A program's own handler of SIGTERM usually ends it with one of these.
        signalled |= isinstance(error, KeyboardInterrupt)
        exits_cleanly = isinstance(error, SystemExit) and not error.code
        if exits_cleanly:
            signalled = watch.is_in_call()
        elif error is not None and not signalled:
            recorder.engine_raised("the program", error)
        if not signalled:
            recorder.guarded(watch.end_step)()
        interrupted = signalled or (error is not None and not exits_cleanly)
        recorder.guarded(watch.sequences.end_all)(interrupted)
        recorder.close(interrupted=signalled)
