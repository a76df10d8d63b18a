"""Copies tensors to the host without waiting for the device, and hands them to another thread."""

import math
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 64


class BufferFull(Exception):
    """The writer has not yet released enough of the buffer."""


def to_device(values: Any, device: torch.device) -> Tensor:
    """A plain copy to a GPU would make the host wait for all the work that is queued there."""
    on_host = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host


class Background:
    """A ring buffer of `size` bytes, and the thread that empties it.

    The engine's thread fills tensors and then submits a job. That may read them, and when it
    returns they are released. Jobs run in order, and must not raise.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        self.size, self._device = size // ALIGNMENT * ALIGNMENT, device
        with torch.inference_mode(False):
            self._bytes = torch.empty(self.size, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
        self._stream = torch.cuda.Stream(device) if is_gpu else None
        # These count bytes, and only grow. The second is set by the writer alone.
        self._taken = self._released = 0
        # The ring begins here. An empty one starts again at its first page, which is still warm.
        self._origin = 0
        self._jobs: SimpleQueue[tuple[Callable[[], None], int, Any]] = SimpleQueue()
        threading.Thread(target=self._work, name="tpgate-tap", daemon=True).start()

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        length = math.prod(shape) * dtype.itemsize
        if self._taken == self._released:
            self._origin = self._taken
        start = (self._taken - self._origin) % self.size
        skipped = self.size - start if start + length > self.size else 0
        taken = self._taken + skipped + -(-length // ALIGNMENT) * ALIGNMENT
        if taken - self._released > self.size:
            raise BufferFull
        self._taken, start = taken, 0 if skipped else start
        return self._bytes[start : start + length].view(dtype).view(shape)

    def fill(
        self, shape: tuple[int, ...], dtype: torch.dtype, write: Callable[[Tensor], object]
    ) -> Tensor:
        """`write` fills a tensor on the device. Returns the host's copy, for the next job."""
        on_host = self._take(shape, dtype)
        if self._stream is None:
            write(on_host)
            return on_host
        staged = torch.empty(shape, dtype=dtype, device=self._device)
        write(staged)
        # The copy has a stream of its own, so that the engine's next kernels need not wait for it.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            on_host.copy_(staged, non_blocking=True)
        staged.record_stream(self._stream)
        return on_host

    def copy(self, tensor: Tensor) -> Tensor:
        return self.fill(tuple(tensor.shape), tensor.dtype, lambda out: out.copy_(tensor))

    def is_idle(self) -> bool:
        return self._jobs.empty()

    def submit(self, job: Callable[[], None]) -> None:
        copied = self._stream and self._stream.record_event(torch.cuda.Event(blocking=True))
        self._jobs.put((job, self._taken, copied))

    def wait(self, seconds: float) -> bool:
        """Returns whether all the jobs so far were done in time."""
        done = threading.Event()
        self._jobs.put((done.set, self._released, None))
        return done.wait(seconds)

    def _work(self) -> None:
        while True:
            job, taken, copied = self._jobs.get()
            try:
                if copied is not None:
                    copied.synchronize()
            except RuntimeError:
                # The device has failed. The engine reports that, and its error is recorded.
                continue
            job()
            self._released = max(self._released, taken)
