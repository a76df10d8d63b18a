"""What open taps change in their process: eager mode, and sealing at exit or SIGTERM."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

import torch

# It is given the error that ends the program, and whether a signal does.
Finish = Callable[[BaseException | None, bool], None]

_open: list[Finish] = []
_undo = ExitStack()
_lock = threading.RLock()


def _exiting() -> None:
    # At an interactive prompt, the last exception did not end the program.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for finish in list(_open):
        finish(error, False)


def _terminated(number: int, frame: object) -> None:
    try:
        for finish in list(_open):
            finish(None, True)
    finally:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def _release_sigterm() -> None:
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGTERM) is _terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _forked() -> None:
    """A child, such as a data loader's worker, must not seal its parent's journals."""
    _open.clear()
    _release_sigterm()


def register(finish: Finish, eager: bool = True) -> None:
    with _lock:
        # Compiled code does not call hooks that were added after it was traced.
        if eager and hasattr(torch.compiler, "set_stance"):
            _undo.enter_context(torch.compiler.set_stance("force_eager"))
        if not _open:
            on_main = threading.current_thread() is threading.main_thread()
            if on_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, _terminated)
                _undo.callback(_release_sigterm)
            atexit.register(_exiting)
            _undo.callback(atexit.unregister, _exiting)
        _open.append(finish)


def unregister(finish: Finish) -> None:
    with _lock:
        if finish in _open:
            _open.remove(finish)
        if not _open:
            _undo.close()


os.register_at_fork(after_in_child=_forked)
