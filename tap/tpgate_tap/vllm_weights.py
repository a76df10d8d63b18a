"""Ends the recording when a trainer replaces vLLM's weights, since no checkpoint has those."""

from collections.abc import Callable
from typing import Any

from . import checkpoint
from .patch import Patches
from .recorder import Recorder
from .vllm_plugin import say

REPLACED = (
    "the engine's weights were replaced, so later requests have no checkpoint to be judged by"
)


class WeightWatch:
    """`loaded` is the journal's `checkpoint`."""

    def __init__(
        self, worker: Any, recorder: Recorder, loaded: dict[str, object] | None, patches: Patches
    ) -> None:
        self._worker, self._recorder = worker, recorder
        self._digests = loaded and loaded["digests"]
        self._is_reloading = False
        for owner, name, around in [
            (worker.model_runner, "reload_weights", self._reload),
            (worker, "update_weights", self._replace),
            (worker, "reset_weights", self._replace),
            (worker.get_model(), "load_weights", self._replace),
        ]:
            if hasattr(owner, name):
                patches.wrap(owner, name, around)

    def _replace(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_reloading:
            self._stop()
        return original(*args, **kwargs)

    def _reload(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Reading the same files again, as after a sleep, replaces nothing."""
        self._is_reloading = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_reloading = False
            given = args[0] if args else kwargs.get("weights_iterator")
            model = self._worker.vllm_config.model_config
            now = checkpoint.describe(model.model, model.revision)["digests"]
            if given is not None or not now or now != self._digests:
                self._stop()

    def _stop(self) -> None:
        if self._recorder.recording:
            say(f"the tap records no more, and its audit will fail: {REPLACED}")
            self._recorder.guarded(self._recorder.end_step)()
            self._recorder.stop("unrecorded", REPLACED)
