"""`Tap`, which records transformers or a hand-written engine."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from . import checkpoint, process, sites
from .calls import Call, Part, logit_rows
from .generate import GenerateWatch
from .hooks import Hooks, first_activation
from .job import Job
from .recorder import TRACE_TOKENS, Budget, Recorder, Setup
from .sequences import Sequences
from .shard import ReduceWatch, local


class Tap:
    """Hooks `model` and records this rank's work into `folder`, until closed or until exit.

    Each request is a case: the first is named `case`, the next `case-2`, and so on. `diff` compares
    the positions below `tokens`. `names` maps the model's module names to a checkpoint's. `rank`
    and `world` default to those of torch.distributed. `run_id` is a name that all ranks of this run
    share and no other run has; without it, the launcher's id and the clock tell runs apart.
    `source` is the folder or hub id that the weights came from, which a model of transformers
    knows itself. Recording stops after `max_tokens`, or after `max_bytes` on all ranks together.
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
    ) -> None:
        joined = dist.is_available() and dist.is_initialized()
        rank = rank if rank is not None else dist.get_rank() if joined else 0
        world = world if world is not None else dist.get_world_size() if joined else 1
        if tokens < 1 or not 0 <= rank < world:
            raise ValueError("`tokens` must be at least 1, and `rank` from 0 to `world` - 1")
        if run_id is not None and not (isinstance(run_id, str) and run_id):
            raise ValueError("`run_id` must be a string that is not empty, or be left out")
        found, config = sites.find(model, names or {}), getattr(model, "config", None)
        revision = None if source else getattr(config, "_commit_hash", None)
        source = source or getattr(config, "_name_or_path", None)
        setup = Setup(
            Path(folder),
            rank,
            world,
            budget=Budget(max_tokens, max_bytes),
            job=Job(run_id, rank, world, joined),
            collective=str(dist.get_backend()) if joined else "none",
            checkpoint=checkpoint.describe(str(source), revision, rank, world) if source else None,
            trace_tokens=tokens,
        )
        self._recorder = recorder = Recorder(found, setup)
        self._sequences = Sequences(recorder, case)
        self._vocabulary = getattr(config, "vocab_size", getattr(found.embed, "num_embeddings", 0))
        # Granite divides the logits after its LM head has returned them.
        self._logits_scaling = getattr(config, "logits_scaling", None) or 1
        self._call: Call | None = None
        self._parts: list[Part] = []
        self._embedding: tuple[Tensor | None, Any] = (None, None)
        self._size = 0
        self._finished = False

        def before(module: Module, hook: Any) -> Any:
            return module.register_forward_pre_hook(hook, with_kwargs=True)

        def after(module: Module, hook: Any) -> Any:
            return module.register_forward_hook(hook, always_call=True)

        self._hooks = Hooks(found, recorder, pieces=True)
        self._watch = ReduceWatch(self._hooks.reducing) if world > 1 else None
        # The module during whose call all-reduces are being watched.
        self._watched: Module | None = None
        self._hooks.handles += [
            before(found.decoder, recorder.guarded(self._called)),
            after(found.decoder, recorder.guarded(self._returned)),
            found.embed.register_forward_hook(recorder.guarded(self._embedded), with_kwargs=True),
            (found.blocks[0].norm or found.blocks[0].module).register_forward_pre_hook(
                recorder.guarded(self._first_layer), with_kwargs=True, prepend=True
            ),
        ]
        if found.head is not None and found.head is not found.embed:
            self._hooks.handles.append(after(found.head, recorder.guarded(self._scored)))
        # An engine may call its layers without calling the decoder, so each is watched too.
        inner = [module for block in found.blocks for module in (block.norm, block.module)]
        for module in [found.decoder, *inner, found.final_norm] if self._watch else []:
            if module is not None:
                self._hooks.handles += [before(module, self._enter), after(module, self._leave)]
        self._generate = GenerateWatch(model, recorder, self._sequences, self._end_step)
        process.register(self._finish)

    def begin(self, case: str, prompt: Iterable[int] | None = None, greedy: bool = False) -> None:
        """Makes the next call the start of a request, with this name.

        With `prompt`, the audit checks that those ids are fed, and a cached prefix can be followed.
        With `greedy` too, it checks that each later token had the largest logit.
        """
        ids = None if prompt is None else [int(token) for token in prompt]
        self._sequences.announced[case] = (ids, greedy)
        self._sequences.case, self._sequences.fresh = case, True

    def batch(self, cases: Iterable[str], counts: Iterable[int] | None = None) -> None:
        """Names the requests in the next call, in order. `counts` are their numbers of tokens."""
        self._sequences.next_batch = (list(cases), None if counts is None else list(counts))

    def close(self) -> None:
        """Removes the hooks and seals the journal."""
        self._finish(None, False)

    def __enter__(self) -> "Tap":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error, False)

    def _finish(self, error: BaseException | None, signalled: bool) -> None:
        if self._finished:
            return
        self._finished = True
        process.unregister(self._finish)
        self._hooks.remove()
        self._generate.patches.remove()
        # A program's own handler of SIGTERM usually ends it with one of these.
        signalled |= isinstance(error, KeyboardInterrupt)
        if isinstance(error, SystemExit) and not error.code:
            signalled = self._recorder.step is not None and self._call is not None
        elif error is not None and not signalled:
            self._recorder.fail(f"{type(error).__name__}: {error}")
        if not signalled:
            self._recorder.guarded(self._end_step)()
        self._recorder.close(interrupted=signalled)

    def _end_step(self) -> None:
        self._hooks.close_block()
        self._recorder.end_step()

    def _enter(self, module: Module, args: Any, kwargs: Any) -> None:
        if self._watch and self._watched is None and self._recorder.recording:
            self._watched = module
            self._watch.__enter__()

    def _leave(self, module: Module, args: Any, output: Any) -> None:
        if self._watch and self._watched is module:
            self._watched = None
            self._watch.__exit__(None, None, None)

    def _called(self, decoder: Module, args: Any, kwargs: Any) -> None:
        self._end_step()
        self._call = Call(decoder, args, kwargs)

    def _embedded(self, embed: Module, args: Any, kwargs: Any, output: Any) -> None:
        self._end_step()
        self._embedding = (local([*args, *kwargs.values()][0]), output)

    def _first_layer(self, module: Module, args: Any, kwargs: Any) -> None:
        """Begins a step. A multimodal model embeds its tokens before it calls its decoder."""
        recorder, sequences, call = self._recorder, self._sequences, self._call or Call()
        (ids, embedded), self._embedding = self._embedding, (None, None)
        # A sharded embedding may be given ids that count from the start of its shard.
        if call.ids is not None and (ids is None or ids.numel() == call.ids.numel()):
            ids = call.ids
        call.mask = self._generate.mask if call.mask is None else call.mask
        self._end_step()
        if not recorder.has_room():
            parts = [] if ids is None else call.parts(ids, len(sequences.previous))
            recorder.unrecorded["tokens"] += sum(len(part.tokens) for part in parts)
            started = sum((part.positions or []).count(0) for part in parts) or sequences.fresh
            recorder.unrecorded["requests"] += 0 if sequences.generating is not None else started
            sequences.fresh = False
            return
        if ids is None or (call.embeds is not None and call.embeds is not embedded):
            for sequence in sequences.generating or [sequences.create(sequences.case)]:
                recorder.unfollowed(sequence.name, "it was given embeddings, and not token ids")
            return
        segments, self._parts = sequences.follow(call, call.parts(ids, len(sequences.previous)))
        if any(segment.start == 0 for segment in segments):
            # The weights may have changed since the last request.
            self._hooks.forget_weights()
        self._size, rows = ids.numel(), [row for part in self._parts for row in part.rows]
        if rows:
            recorder.begin_step(segments, self._size, rows)
            self._hooks.add_embedding(first_activation(embedded))

    def _returned(self, decoder: Module, args: Any, output: Any) -> None:
        call, self._call = self._call, None
        # PyTorch passes no output if the call raised, and the engine may go on to catch that.
        error = sys.exc_info()[1]
        if output is None and error is not None:
            self._recorder.fail(f"a forward pass raised {type(error).__name__}: {error}")
        elif call is not None and self._recorder.step is not None:
            made = getattr(output, "cache", None) or getattr(output, "past_key_values", None)
            self._sequences.tag(made if call.cache is None else call.cache, self._parts)

    def _scored(self, head: Module, args: Any, output: Any) -> None:
        logits, step = first_activation(output), self._recorder.step
        if logits is None or step is None:
            return
        self._hooks.close_block()
        logits = local(logits).reshape(-1, local(logits).shape[-1])
        found = logit_rows(self._parts, self._size, len(logits))
        if list(found.values()) != list(range(len(logits))):
            logits = logits[list(found.values())]
        if self._logits_scaling != 1:
            logits = logits / self._logits_scaling
        self._recorder.add_logits(list(found), logits, whole=logits.shape[1] >= self._vocabulary)
        self._recorder.end_step()
