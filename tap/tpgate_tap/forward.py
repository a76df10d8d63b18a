"""Follows the forward passes of a model under `Tap`, and records each as a step."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import arithmetic, quantization
from .calls import Call, Part, logit_rows
from .generate import GenerateWatch
from .hooks import Hooks, first_activation
from .recorder import Recorder
from .sequences import Sequences
from .shard import ReduceWatch, local
from .sites import Sites


def scoring_module(model: Module, head: Module | None) -> Module | None:
    """The model of transformers that holds the LM head, and returns the logits to sample from."""
    owners = (it for it in model.modules() if hasattr(it, "generate") and head in [*it.children()])
    return next(owners, None)


def state_dtype(cache: Any) -> torch.dtype | None:
    """The type in which a cache of transformers keeps DeltaNet's state."""
    for layer in getattr(cache, "layers", ()):
        states = getattr(layer, "recurrent_states", None)
        for state in states.values() if isinstance(states, dict) else [states]:
            if isinstance(state, Tensor):
                return state.dtype
    return None


def before(module: Module, hook: Any) -> Any:
    return module.register_forward_pre_hook(hook, with_kwargs=True)


def after(module: Module, hook: Any) -> Any:
    return module.register_forward_hook(hook, always_call=True)


class ForwardWatch:
    def __init__(self, model: Module, found: Sites, recorder: Recorder, case: str) -> None:
        self._recorder, self._sites = recorder, found
        self.sequences = Sequences(recorder, case)
        config = getattr(model, "config", None)
        self._vocabulary = getattr(config, "vocab_size", getattr(found.embed, "num_embeddings", 0))
        self._call: Call | None = None
        self._parts: list[Part] = []
        self._embedding: tuple[Tensor | None, Any] = (None, None)
        self._size, self._dtype = 0, arithmetic.loaded_dtype(found)
        self._state_dtype: torch.dtype | None = None
        self._quantized = quantization.of_model(model)
        # The LM head's output waits here while the model that called it is still running.
        self._is_scoring, self._head_output = False, None
        scorer = scoring_module(model, found.head)
        self._logits_scaling = (scorer and getattr(scorer.config, "logits_scaling", None)) or 1
        self._logits_cap = getattr(scorer and scorer.config, "final_logit_softcapping", None)

        self._handles = [
            before(found.decoder, self._wrap(self._called)),
            after(found.decoder, self._wrap(self._returned)),
        ]
        if found.head is not None and found.head is not found.embed:
            self._handles.append(after(found.head, self._wrap(self._head_returned)))
        if scorer is not None:
            self._handles.append(before(scorer, self._wrap(self._scoring)))
            self._handles.append(after(scorer, self._wrap(self._scored)))
        self._hooks: Hooks | None = None
        self._watch: ReduceWatch | None = None
        # The module during whose call all-reduces are being watched.
        self._watched: Module | None = None
        self._hook_layers()
        self._generate = GenerateWatch(model, recorder, self.sequences, self.end_step)

    def _wrap(self, hook: Any) -> Any:
        return self._recorder.guarded(hook)

    def _hook_layers(self) -> None:
        found, first = self._sites, self._sites.blocks[0]
        self._hooks = Hooks(found, self._recorder, pieces=True)
        self._handles += [
            found.embed.register_forward_hook(self._wrap(self._embedded), with_kwargs=True),
            (first.norm or first.module).register_forward_pre_hook(
                self._wrap(self._first_layer), with_kwargs=True, prepend=True
            ),
        ]
        if self._recorder.world == 1:
            return
        self._watch = ReduceWatch(self._hooks.reducing)
        # An engine may call its layers without calling the decoder, so each is watched too.
        inner = [module for block in found.blocks for module in (block.norm, block.module)]
        for module in [found.decoder, *inner, found.final_norm]:
            if module is not None:
                self._handles += [before(module, self._enter), after(module, self._leave)]

    def remove(self) -> None:
        for handle in [*self._handles, *filter(None, [self._hooks])]:
            handle.remove()
        self._generate.patches.remove()

    def is_in_call(self) -> bool:
        return self._recorder.is_in_step and self._call is not None

    def end_step(self) -> None:
        self._close_block()
        self._recorder.end_step()

    def _close_block(self) -> None:
        if self._hooks is not None:
            self._hooks.close_block()

    def _enter(self, module: Module, args: Any, kwargs: Any) -> None:
        if self._watch and self._watched is None and self._recorder.recording:
            self._watched = module
            self._watch.__enter__()

    def _leave(self, module: Module, args: Any, output: Any) -> None:
        if self._watch and self._watched is module:
            self._watched = None
            self._watch.__exit__(None, None, None)

    def _called(self, decoder: Module, args: Any, kwargs: Any) -> None:
        self.end_step()
        self._call = Call(decoder, args, kwargs)

    def _embedded(self, embed: Module, args: Any, kwargs: Any, output: Any) -> None:
        self.end_step()
        self._embedding = (local([*args, *kwargs.values()][0]), output)

    def _first_layer(self, module: Module, args: Any, kwargs: Any) -> None:
        """Begins a step. A multimodal model embeds its tokens before it calls its decoder."""
        recorder, sequences, call = self._recorder, self.sequences, self._call or Call()
        (ids, embedded), self._embedding = self._embedding, (None, None)
        # A sharded embedding may be given ids that count from the start of its shard.
        if call.ids is not None and (ids is None or ids.numel() == call.ids.numel()):
            ids = call.ids
        call.mask = self._generate.mask if call.mask is None else call.mask
        self.end_step()
        if not recorder.recording:
            return
        if ids is None or (call.embeds is not None and call.embeds is not embedded):
            for sequence in sequences.generating or [sequences.create(sequences.case)]:
                recorder.unfollowed(sequence.request, "it was given embeddings, and not token ids")
            return
        segments, self._parts = sequences.follow(call, call.parts(ids, len(sequences.previous)))
        if any(segment.start == 0 for segment in segments):
            # The weights may have changed since the last request.
            if self._hooks is not None:
                self._hooks.forget_weights()
            self._dtype = arithmetic.loaded_dtype(self._sites)
        self._size = ids.numel()
        if segments:
            recorder.begin_step(segments, self._size, self._arithmetic(call, args, kwargs))
        if segments and self._hooks is not None:
            self._hooks.add_embedding(first_activation(embedded))

    def _arithmetic(self, call: Call, args: Any, kwargs: Any) -> dict[str, object]:
        hidden = first_activation(*args, *kwargs.values())
        device, dtype = hidden.device if hidden is not None else torch.device("cpu"), self._dtype
        if torch.is_autocast_enabled(device.type):
            dtype = max(
                dtype, torch.get_autocast_dtype(device.type), key=arithmetic.PRECISIONS.index
            )
        self._state_dtype = state_dtype(call.cache) or self._state_dtype
        fp32_scores = arithmetic.has_fp32_scores(getattr(self._sites.decoder, "config", None))
        return arithmetic.describe(
            dtype, device, fp32_scores, state_dtype=self._state_dtype, quantized=self._quantized
        )

    def _returned(self, decoder: Module, args: Any, output: Any) -> None:
        call, self._call = self._call, None
        # PyTorch passes no output if the call raised, and the engine may go on to catch that.
        error = sys.exc_info()[1]
        if output is None and error is not None:
            self._recorder.engine_raised("a forward pass", error)
        elif call is not None and self._recorder.is_in_step:
            made = getattr(output, "cache", None) or getattr(output, "past_key_values", None)
            self.sequences.tag(made if call.cache is None else call.cache, self._parts)

    def _scoring(self, scorer: Module, args: Any, kwargs: Any) -> None:
        self._is_scoring = True

    def _head_returned(self, head: Module, args: Any, output: Any) -> None:
        if self._is_scoring:
            self._head_output = output
        else:
            self._add_head_output(output)

    def _scored(self, scorer: Module, args: Any, output: Any) -> None:
        """Granite divides the logits after its LM head, and the audit must see that it did."""
        of_head, self._head_output, self._is_scoring = self._head_output, None, False
        own, logits = first_activation(of_head), getattr(output, "logits", None)
        if own is not None and isinstance(logits, Tensor) and logits.shape == own.shape:
            self._add_logits(logits)
        elif output is not None:
            self._add_head_output(of_head)

    def _add_head_output(self, output: Any) -> None:
        if (logits := first_activation(output)) is None:
            return
        logits, cap = (
            logits if self._logits_scaling == 1 else logits / self._logits_scaling,
            self._logits_cap,
        )
        self._add_logits((logits / cap).tanh() * cap if cap else logits)

    def _add_logits(self, logits: Tensor) -> None:
        if self._recorder.is_in_step:
            self._close_block()
            logits = local(logits).reshape(-1, local(logits).shape[-1])
            places = logit_rows(self._parts, self._size, len(logits))
            self._recorder.add_logits(places, logits, whole=logits.shape[1] >= self._vocabulary)
