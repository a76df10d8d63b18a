"""The plugin that vLLM loads through `vllm.general_plugins`. It does nothing without TPGATE_TAP.

An engine that it cannot record is told so while it starts, and then runs without the tap.
"""

import copy
import functools
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import unauditable
from .budget import Limits
from .folder import HEADER, earlier_run, write_unrecorded

VARIABLE = "TPGATE_TAP"
# The workers of a dense model are told that there is one replica, however many there are.
HAS_REPLICAS = "TPGATE_TAP_HAS_REPLICAS"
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


def run_unrecorded(folder: Path, why: str) -> None:
    say(f"the engine runs unrecorded, and its audit will fail: {why}")
    write_unrecorded(folder, why)


def register() -> None:
    if not os.environ.get(VARIABLE):
        return
    # vLLM's other processes inherit this, and may have another working directory.
    folder = Path(os.environ[VARIABLE]).expanduser().absolute()
    os.environ[VARIABLE] = str(folder)

    try:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.worker.worker_base import WorkerBase

        require(EngineArgs, "create_engine_config", "enforce_eager")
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

    limits, as_given = Limits.read(), copy.copy(engine_args)
    as_given.compilation_config = copy.deepcopy(engine_args.compilation_config)
    engine_args.enforce_eager = True
    config = original(engine_args, *args, **kwargs)
    parallel = config.parallel_config
    # Further API servers and nodes come here too, perhaps after the recording has begun.
    is_first = multiprocessing.parent_process() is None and not getattr(parallel, "node_rank", 0)
    if is_first and any((place / HEADER).exists() for place in (folder, folder / "dp-0")):
        raise earlier_run(folder)
    if why := unauditable.of_vllm(config):
        run_unrecorded(folder, why)
        return config if as_given.enforce_eager else original(as_given, *args, **kwargs)
    if parallel.data_parallel_size > 1:
        os.environ[HAS_REPLICAS] = "1"
    say(
        f"recording prompts and activations into {folder}, up to {limits.max_tokens} tokens or "
        f"{limits.max_bytes} bytes. Eager mode is on, so compiled graphs are not tested."
    )
    if warning := unauditable.only_for_diff(config.model_config.hf_config):
        say(warning)
    if __version__.split("+")[0] not in TRIED:
        say(f"the tap has been tried with vLLM {', '.join(TRIED)}, and this is {__version__}")
    return config


def worker_created(
    folder: Path, original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any
) -> None:
    from .patch import Patches

    def load_model(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        try:
            from .vllm_worker import WorkerTap

            # Each kind of worker overrides other methods, so the instance is patched, not a class.
            worker.tpgate_tap = WorkerTap(worker, folder)
        except (ImportError, Unrecordable) as why:
            run_unrecorded(folder, str(why))
        return loaded

    original(worker, *args, **kwargs)
    Patches().wrap(worker, "load_model", load_model)
