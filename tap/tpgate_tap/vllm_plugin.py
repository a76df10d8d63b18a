"""The plugin that vLLM loads through `vllm.general_plugins`. It does nothing without TPGATE_TAP.

An engine that it cannot record is told so while it starts, and then runs without the tap.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import unauditable
from .budget import Limits
from .folder import write_unrecorded
from .retention import Retention, next_number, path_of, place_for_reason

VARIABLE = "TPGATE_TAP"
# The workers of a dense model are told that there is one replica, however many there are.
REPLICAS = "TPGATE_TAP_REPLICAS"
# A night sets this to find out whether a failure needs the compiled code.
EAGER = "TPGATE_TAP_EAGER"
TRIED = ("0.32.0",)


class Unrecordable(Exception):
    """The reason why this engine cannot be recorded."""


def require(owner: Any, *names: str) -> None:
    """Finds a version of vLLM in which something that the tap relies on has moved."""
    from vllm import __version__

    kind = owner if isinstance(owner, type) else type(owner)
    for name in names:
        if not hasattr(owner, name) and name not in getattr(owner, "__annotations__", {}):
            raise Unrecordable(
                f"vLLM {__version__} has no {kind.__name__}.{name}, which the tap needs; "
                f"use vLLM {', '.join(TRIED)}"
            )


def say(message: str) -> None:
    from vllm.logger import init_logger

    init_logger("vllm.tpgate_tap").warning("tpgate: %s", message)


def announce_unrecorded(why: str, write: Callable[[str], None]) -> None:
    say(f"the engine runs unrecorded, and its audit will fail: {why}")
    try:
        write(why)
    except OSError as error:
        say(f"that reason cannot be stored: {error}")


def run_unrecorded(folder: Path, why: str) -> None:
    announce_unrecorded(why, lambda it: write_unrecorded(place_for_reason(folder), it))


def is_eager(config: Any) -> bool:
    """Whether hooks run in every step, which they do not in compiled code or a CUDA graph."""
    compilation = config.compilation_config
    return not compilation.mode and not getattr(compilation.cudagraph_mode, "value", 0)


def replicas(config: Any) -> int:
    return max(int(os.environ.get(REPLICAS, 1)), int(config.parallel_config.data_parallel_size))


def folder_of_replica(folder: Path, config: Any) -> Path:
    replica = getattr(config.parallel_config, "data_parallel_index", 0)
    return folder / f"dp-{replica}" if replica or replicas(config) > 1 else folder


def register() -> None:
    if not os.environ.get(VARIABLE):
        return
    # vLLM's other processes inherit this, and may have another working directory.
    folder = Path(os.environ[VARIABLE]).expanduser().absolute()
    os.environ[VARIABLE] = str(folder)

    try:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.worker.worker_base import WorkerBase

        require(EngineArgs, "create_engine_config")
        require(WorkerBase, "load_model")
    except (ImportError, Unrecordable) as why:
        return run_unrecorded(folder, str(why))
    wrap_for_all(EngineArgs, "create_engine_config", functools.partial(configure, folder))
    wrap_for_all(WorkerBase, "__init__", functools.partial(worker_created, folder))


def wrap_for_all(kind: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(kind, name, wrapper)


def configure(
    folder: Path, original: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any
) -> Any:
    from vllm import __version__

    if os.environ.get(EAGER) == "1":
        engine_args.enforce_eager = True
    config = original(engine_args, *args, **kwargs)
    try:
        limits, why = Limits.read(), unauditable.of_vllm(config)
    except ValueError as error:
        why = str(error)
    if why is not None:
        run_unrecorded(folder, why)
        return config
    os.environ[REPLICAS] = str(config.parallel_config.data_parallel_size)
    what = "every site's activations" if is_eager(config) else "the KV cache"
    say(
        f"recording prompts and {what} into {folder}, up to {limits.max_tokens} tokens or "
        f"{limits.max_bytes} bytes"
    )
    if warning := unauditable.only_for_diff(config.model_config.hf_config):
        say(warning)
    if __version__.split("+")[0] not in TRIED:
        say(f"the tap has been tried with vLLM {', '.join(TRIED)}, and this is {__version__}")
    return config


def attach(
    worker: Any, folder: Path, number: int, replaced: dict[str, object] | None = None
) -> Any:
    """Returns a tap on the worker, whose first recording in `folder` has this number. `replaced` is
    the journal's `checkpoint`, if a trainer has replaced the weights."""
    from .vllm_compiled import CompiledTap
    from .vllm_eager import EagerTap
    from .vllm_setup import find_sites, setup_for, shows_every_site

    sites, setup = find_sites(worker), setup_for(worker, path_of(folder, number), replaced)
    kind = EagerTap if shows_every_site(worker) else CompiledTap
    return kind(worker, sites, setup, Retention(folder, setup.limits, setup.world, number), number)


def worker_created(
    folder: Path, original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any
) -> None:
    from .patch import Patches
    from .vllm_adapters import Adapters
    from .vllm_weights import WeightWatch

    def start(where: Path, first: int, replaced: dict[str, object] | None = None) -> Any:
        try:
            # Each kind of worker overrides other methods, so the instance is patched, not a class.
            worker.tpgate_tap = attach(worker, where, first, replaced)
        except (ImportError, OSError, Unrecordable, ValueError) as why:
            return run_unrecorded(folder, str(why))
        return worker.tpgate_tap

    def load_model(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        try:
            require(worker, "model_runner", "get_model", "execute_model")
            # These two outlive a recording.
            worker.tpgate_adapters = Adapters(worker)
            WeightWatch(worker, start)
        except (AttributeError, Unrecordable) as why:
            run_unrecorded(folder, str(why))
        else:
            start(own, number)
        return loaded

    original(worker, *args, **kwargs)
    # The ranks have yet to meet, so none of them has begun the recording that all will choose.
    own = folder_of_replica(folder, worker.vllm_config)
    number = next_number(own)
    Patches().wrap(worker, "load_model", load_model)
