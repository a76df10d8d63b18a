"""Learns the prompts, the settings and the answers of transformers' `generate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .patch import Patches
from .recorder import Recorder
from .sampling import OfGenerate
from .sequences import Sequences


class GenerateWatch:
    """`end_step` records the forward pass that is still open."""

    def __init__(
        self, model: Module, recorder: Recorder, sequences: Sequences, end_step: Callable[[], None]
    ) -> None:
        self._recorder, self._sequences, self._end_step = recorder, sequences, end_step
        self._given: dict[str, Any] = {}
        self._width, self._stops, self._pad = 0, set[int](), None
        # The attention mask of the prompts, for a cache whose forward passes are not given it.
        self.mask: Tensor | None = None
        self.patches = Patches()
        # What torch.compile returns passes `generate` on to the model inside it.
        model = getattr(model, "_orig_mod", model)
        # Only here can the tap see the settings after transformers has merged their sources.
        if hasattr(model, "generate") and hasattr(model, "_get_logits_processor"):
            self.patches.wrap(model, "generate", self._generate)
            self.patches.wrap(model, "_get_logits_processor", self._get_logits_processor)

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if args else kwargs.get("inputs")
        self._given = {"ids": kwargs.get("input_ids", inputs), "mask": kwargs.get("attention_mask")}
        self._given["custom"] = bool(
            kwargs.get("logits_processor") or kwargs.get("custom_generate")
        )
        try:
            output = original(*args, **kwargs)
            self._recorder.guarded(self._finished)(output)
            return output
        finally:
            for sequence in self._sequences.generating or []:
                self._recorder.guarded(self._recorder.ended)(sequence.request, is_complete=False)
            self._sequences.generating, self._given, self.mask = None, {}, None

    def _get_logits_processor(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        processors = original(*args, **kwargs)
        config = args[0] if args else kwargs.get("generation_config")
        self._recorder.guarded(self._started)(list(processors), config, kwargs)
        return processors

    def _started(self, processors: list[Any], config: Any, kwargs: dict[str, Any]) -> None:
        ids, self._given["ids"] = self._given.get("ids"), None
        self._end_step()
        if not isinstance(ids, Tensor) or ids.dim() != 2 or not self._recorder.recording:
            return
        masks = [self._given["mask"], (kwargs.get("model_kwargs") or {}).get("attention_mask")]
        fitting = (it for it in masks if isinstance(it, Tensor) and it.dim() == 2)
        mask = next(fitting, torch.ones_like(ids))
        beams = config.num_beams or 1
        copies = max(beams, config.num_return_sequences or 1)
        self.mask, self._width = mask.repeat_interleave(copies, 0), ids.shape[1]
        eos = config.eos_token_id
        self._stops = set(torch.as_tensor([] if eos is None else eos).flatten().tolist())
        self._pad = config.pad_token_id
        settings = OfGenerate(config, processors, self._given["custom"], ids)
        most = config.max_new_tokens or max(1, (config.max_length or 0) - self._width)
        rows = zip(ids.repeat_interleave(copies, 0), self.mask.bool(), strict=True)
        sequences, created = self._sequences, []
        for index, (row, kept) in enumerate(rows):
            prompt = sampling = None
            # With a cache, `generate` may be given only the tokens that the cache lacks.
            if len(row) == len(kept):
                prompt = row[kept].tolist()
                sampling = settings.row(index, row.tolist(), kept.tolist())
            created.append(sequences.create(sequences.case, prompt, sampling, most))
        sequences.generating = created
        why = None
        if beams > 1:
            why = "beam search moves sequences between the rows of its batch"
        elif config.cache_implementation == "quantized":
            why = "its KV cache is quantised, and the audit's is not"
        for sequence in created:
            if why:
                self._recorder.unfollowed(sequence.request, why)

    def _finished(self, output: Any) -> None:
        self._end_step()
        if not (self._sequences.generating and self._recorder.recording):
            return
        answers = getattr(output, "sequences", output)[:, self._width :].tolist()
        for sequence, tokens in zip(self._sequences.generating, answers, strict=False):
            if sequence.prompt is not None:
                own = self._without_padding(tokens) if len(answers) > 1 else tokens
                self._recorder.sampled(sequence.request, len(sequence.prompt), own)
            self._recorder.ended(sequence.request)

    def _without_padding(self, tokens: list[int]) -> list[int]:
        """A row that has ended is filled with padding until the whole batch has."""
        for at, token in enumerate(tokens):
            if token in self._stops:
                return tokens[: at + 1]
            if token == self._pad and set(tokens[at:]) == {token}:
                return tokens[:at]
        return tokens
