"""Begins a new recording when a trainer replaces vLLM's weights, with the digests of the new ones.

The audit judges that recording only against a checkpoint that has all of those.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from . import checkpoint
from .patch import Patches
from .recording import Setup, log_own_error
from .vllm_plugin import say

Original = Callable[..., Any]
# It starts a tap, from a folder, the first recording's number and the journal's `checkpoint`.
Start = Callable[[Path, int, dict[str, object]], Any]
LAYER = re.compile(r"\blayers\.(\d+)\.")
# A trainer may send these although the checkpoint does not store them.
UNSTORED = ("lm_head.weight", "inv_freq")


def is_digested_here(name: str, setup: Setup, layers: range) -> bool:
    """Each tensor is digested by one rank of the stage that uses it."""
    if layer := LAYER.search(name):
        is_used = int(layer[1]) in layers
    else:
        is_used = setup.stage.index == 0 if "embed_tokens" in name else setup.stage.is_last
    return is_used and xxh3_64_intdigest(name.encode()) % setup.stage_world == setup.stage_rank


class WeightWatch:
    """It must be made before the first tap, so that it still sees steps once that is closed."""

    def __init__(self, worker: Any, start: Start) -> None:
        self._worker, self._start = worker, start
        self._files = self._describe_files()
        self._digests = dict(self._files["digests"])
        # The setup of the last recording, and where the next begins. It is set between those two.
        self._paused: tuple[Setup, Path, int] | None = None
        self._loads, self._is_reading_files = 0, False
        # The tensors that have been loaded since the last step.
        self._given: set[str] = set()
        for owner, name, around in [
            (worker, "execute_model", self._execute_model),
            (worker.model_runner, "reload_weights", self._reload),
            (worker, "update_weights", self._update),
            (worker, "reset_weights", self._update),
            (worker.get_model(), "load_weights", self._load),
        ]:
            if hasattr(owner, name):
                Patches().wrap(owner, name, around)

    def _describe_files(self) -> dict[str, Any]:
        model = self._worker.vllm_config.model_config
        return checkpoint.describe(model.model, model.revision)

    def _pause(self) -> None:
        """Ends the recording. A trainer may make any number of calls before the next step."""
        if tap := vars(self._worker).pop("tpgate_tap", None):
            self._paused = tap.setup, tap.retention.folder, tap.next_number()
            tap.close()

    def _layers(self) -> range:
        config = self._worker.vllm_config
        return range(*config.model_config.get_layers_start_end_indices(config.parallel_config))

    def _execute_model(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._paused is None:
            return original(*args, **kwargs)
        (setup, folder, number), self._paused, layers = self._paused, None, self._layers()
        self._given.clear()
        own = {at: it for at, it in self._digests.items() if is_digested_here(at, setup, layers)}
        say("the weights were replaced; the audit needs --model with a checkpoint of them")
        if tap := self._start(folder, number, self._files | {"digests": own}):
            tap.ready()
        return self._worker.execute_model(*args, **kwargs)

    def _load(self, original: Original, weights: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        self._loads += 1
        if not self._is_reading_files:
            self._pause()
            weights = self._digesting(weights)
        return original(weights, *args, **kwargs)

    def _digesting(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        stored, layers = self._files["digests"], self._layers()
        for name, tensor in weights:
            self._digests.pop(name, None)
            self._given.add(name)
            try:
                if stored and name not in stored and not name.endswith(UNSTORED):
                    # It may take the place of any tensor that was not given by its own name.
                    self._digests = {
                        at: it for at, it in self._digests.items() if at in self._given
                    }
                elif self._paused and is_digested_here(name, self._paused[0], layers):
                    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
                    self._digests[name] = xxh3_64_hexdigest(data.numpy().data)
            except Exception as error:
                log_own_error(error)
            yield name, tensor

    def _update(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Weights that do not pass through `load_weights` are not known."""
        self._pause()
        loads = self._loads
        try:
            return original(*args, **kwargs)
        finally:
            if self._loads == loads:
                self._digests.clear()

    def _reload(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Reading the same files again, as after a sleep, replaces nothing."""
        if (args[0] if args else kwargs.get("weights_iterator")) is not None:
            return self._update(original, *args, **kwargs)
        self._is_reading_files = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_reading_files, before, self._files = False, self._files, self._describe_files()
            tap = getattr(self._worker, "tpgate_tap", None)
            is_same = self._files["digests"] and self._files["digests"] == before["digests"]
            if not is_same or (tap and tap.setup.weights_replaced):
                self._pause()
            self._digests = dict(self._files["digests"])
