"""Keeps track of the files from which a worker of vLLM has loaded each LoRA adapter."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from .checkpoint import READ_BYTES
from .patch import Patches

FILES = ("adapter_config.json", "adapter_model.safetensors")


def describe(given: str) -> dict[str, object]:
    """The journal's `adapter`. A path that is no folder is a hub id, which vLLM downloads."""
    from vllm.lora.utils import get_adapter_absolute_path

    folder, digest = Path(get_adapter_absolute_path(given)), xxh3_64()
    with suppress(OSError):
        for name in FILES:
            with (folder / name).open("rb") as file:
                while data := file.read(READ_BYTES):
                    digest.update(data)
        return {"path": str(folder), "digest": digest.hexdigest()}
    return {"path": str(folder)}


class Adapters:
    """An adapter's files may change while the engine goes on with what it read from them."""

    def __init__(self, worker: Any) -> None:
        self._loaded: dict[int, dict[str, object]] = {}
        self._manager = getattr(worker.model_runner, "lora_manager", None)
        self._is_sharded = getattr(worker.vllm_config.lora_config, "fully_sharded_loras", False)
        if self._manager is not None:
            Patches().wrap(self._manager, "_load_adapter", self._load)

    def _load(self, original: Callable[..., Any], lora_request: Any) -> Any:
        loaded = original(lora_request)
        self._loaded[lora_request.lora_int_id] = describe(lora_request.lora_path)
        return loaded

    def of(self, data: Any) -> dict[str, object] | None:
        """The adapter that a new request is about to be run with."""
        if (asked := data.lora_request) is None or self._manager is None:
            return None
        if asked.load_inplace or asked.lora_int_id not in self._manager.list_adapters():
            self._loaded[asked.lora_int_id] = describe(asked.lora_path)
        return self._loaded[asked.lora_int_id]

    def why_unfollowed(self, data: Any) -> str | None:
        if data.lora_request is not None and self._is_sharded:
            return "its adapter is divided as --fully-sharded-loras says, and the audit's is not"
        return None

    def has_changed(self, data: Any, adapter: dict[str, object] | None) -> bool:
        """Whether other weights have been loaded under the id of a running request's `adapter`."""
        return adapter is not None and self._loaded[data.lora_request.lora_int_id] != adapter
