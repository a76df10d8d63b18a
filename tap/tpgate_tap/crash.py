"""Tells a worker that crashed from one that was killed, since both leave a whole journal."""

import faulthandler
from collections.abc import Callable
from pathlib import Path

from .folder import create_private


def watch(path: Path) -> Callable[[], None]:
    """Has a fatal signal, such as SIGSEGV, write the stack to `path`. Returns what ends that."""
    # There is one handler for the process, and the user may be using it.
    if faulthandler.is_enabled():
        return lambda: None
    file = create_private(path)
    faulthandler.enable(file)

    def end() -> None:
        if not file.closed:
            faulthandler.disable()
            file.close()
            path.unlink(missing_ok=True)

    return end
