"""Ends the recording when a trainer replaces vLLM's weights, since no checkpoint has those."""

from collections.abc import Callable
from typing import Any

from . import checkpoint
from .patch import Patches
from .vllm_plugin import say

REPLACED = (
    "the engine's weights were replaced, so later requests have no checkpoint to be judged by"
)


def watch_weights(
    worker: Any, loaded: dict[str, object] | None, patches: Patches, stop: Callable[[str], bool]
) -> None:
    """`loaded` is the journal's `checkpoint`. `stop` returns whether the tap was recording."""
    is_reloading = False

    def replaced() -> None:
        if stop(REPLACED):
            say(f"the tap records no more, and its audit will fail: {REPLACED}")

    def replace(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not is_reloading:
            replaced()
        return original(*args, **kwargs)

    def reload(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Reading the same files again, as after a sleep, replaces nothing."""
        nonlocal is_reloading
        is_reloading = True
        try:
            return original(*args, **kwargs)
        finally:
            is_reloading = False
            given = args[0] if args else kwargs.get("weights_iterator")
            model = worker.vllm_config.model_config
            now = checkpoint.describe(model.model, model.revision)["digests"]
            if given is not None or not now or now != (loaded and loaded["digests"]):
                replaced()

    for owner, name, around in [
        (worker.model_runner, "reload_weights", reload),
        (worker, "update_weights", replace),
        (worker, "reset_weights", replace),
        (worker.get_model(), "load_weights", replace),
    ]:
        if hasattr(owner, name):
            patches.wrap(owner, name, around)
