"""The plugin that vLLM loads through `vllm.general_plugins`. It does nothing without TPGATE_TAP.

What it cannot record, it refuses while the engine starts. After that, it raises no error.
"""

import functools
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .journal import earlier_run
from .recorder import Budget

VARIABLE = "TPGATE_TAP"
# The workers of a dense model are told that there is one replica, however many there are.
HAS_REPLICAS = "TPGATE_TAP_HAS_REPLICAS"
TRIED = ("0.32.0",)


def refusal(why: str) -> RuntimeError:
    return RuntimeError(f"tpgate: {why}, or unset {VARIABLE} to run without the tap")


def require(owner: Any, *names: str) -> None:
    """Refuses a version of vLLM in which something that the tap relies on has moved."""
    from vllm import __version__

    kind = owner if isinstance(owner, type) else type(owner)
    for name in names:
        if not hasattr(owner, name) and name not in getattr(owner, "__annotations__", {}):
            raise refusal(
                f"vLLM {__version__} has no {kind.__name__}.{name}, which the tap needs; "
                f"use vLLM {', '.join(TRIED)}"
            )


def say(message: str) -> None:
    from vllm.logger import init_logger

    init_logger("vllm.tpgate_tap").warning("tpgate: %s", message)


def register() -> None:
    if not os.environ.get(VARIABLE):
        return
    # vLLM's other processes inherit this, and may have another working directory.
    folder = Path(os.environ[VARIABLE]).expanduser().absolute()
    os.environ[VARIABLE] = str(folder)

    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.worker_base import WorkerBase

    require(EngineArgs, "create_engine_config", "enforce_eager")
    require(WorkerBase, "load_model")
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

    budget = Budget()
    engine_args.enforce_eager = True
    config = original(engine_args, *args, **kwargs)
    parallel = config.parallel_config
    for name in ("pipeline", "prefill_context", "decode_context"):
        if getattr(parallel, f"{name}_parallel_size", 1) > 1:
            raise refusal(
                f"the tap cannot follow --{name.replace('_', '-')}-parallel-size; drop it"
            )
    if getattr(parallel, "use_ubatching", False):
        raise refusal("the tap cannot follow micro-batches; drop --enable-dbo")
    if parallel.data_parallel_size > 1:
        os.environ[HAS_REPLICAS] = "1"
    # Further API servers come here too, as children, and perhaps after the recording has begun.
    is_first = multiprocessing.parent_process() is None
    if is_first and any((place / "run.json").exists() for place in (folder, folder / "dp-0")):
        raise earlier_run(folder)
    say(
        f"recording prompts and activations into {folder}, up to {budget.max_tokens} tokens or "
        f"{budget.max_bytes} bytes. Eager mode is on, so compiled graphs are not tested."
    )
    if __version__.split("+")[0] not in TRIED:
        say(f"the tap has been tried with vLLM {', '.join(TRIED)}, and this is {__version__}")
    return config


def worker_created(
    folder: Path, original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any
) -> None:
    from .patch import Patches
    from .vllm_worker import WorkerTap

    def load_model(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        # Each kind of worker overrides other methods, so the instance is patched and not a class.
        worker.tpgate_tap = WorkerTap(worker, folder)
        return loaded

    original(worker, *args, **kwargs)
    Patches().wrap(worker, "load_model", load_model)
