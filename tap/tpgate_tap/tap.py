"""The tap's module hooks. They only read tensors, and never communicate between ranks."""

import atexit
import os
import socket
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from . import sites
from .job import Job
from .journal import SCHEMA, Journal
from .shard import Pieces, ReduceWatch, local, owned_columns
from .sketch import sketch, top_logits

# From finest to coarsest.
PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def first_tensor(*values: Any) -> torch.Tensor | None:
    """The first tensor of activations among a module's arguments or results."""
    for value in values:
        if isinstance(value, tuple | list):
            value = first_tensor(*value)
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value
    return None


class Tap:
    """Hooks `model` and writes this rank's journal into `folder`, until closed or until exit.

    Each sequence is a case: the first is named `case`, the next `case-2`, and so on. Positions
    below `tokens` are traced. `names` maps the model's module names to a checkpoint's. `rank` and
    `world` default to those of torch.distributed. `run_id` is a name that all ranks of this run
    share and no other run has; without it, the launcher's id and the clock tell runs apart.
    """

    def __init__(
        self,
        model: Module,
        folder: str | os.PathLike[str],
        *,
        case: str = "prompt",
        tokens: int = 512,
        names: Mapping[str, str] | None = None,
        rank: int | None = None,
        world: int | None = None,
        run_id: str | None = None,
    ) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self._rank = rank if rank is not None else dist.get_rank() if joined else 0
        self._world = world if world is not None else dist.get_world_size() if joined else 1
        if tokens < 1 or not 0 <= self._rank < self._world:
            raise ValueError("`tokens` must be at least 1, and `rank` from 0 to `world` - 1")
        if run_id is not None and not (isinstance(run_id, str) and run_id):
            raise ValueError("`run_id` must be a string that is not empty, or be left out")
        found = sites.find(model, names or {})
        self._journal = Journal(Path(folder), self._rank, self._world)
        self._job = Job(run_id, self._rank, self._world, joined)
        self._failure: str | None = None
        self._limit, self._case, self._fresh = tokens, case, True
        self._uses: Counter[str] = Counter()
        self._start = self._end = self._vocabulary = 0
        self._precision = -1
        self._pieces: dict[tuple[str, int], Pieces] = {}
        self._hello(next(model.parameters()).device, dist.get_backend() if joined else "none")

        self._embed_path, embed = found.embed
        self._hooks = [
            found.decoder.register_forward_pre_hook(self._called, with_kwargs=True),
            found.decoder.register_forward_hook(self._returned, always_call=True),
            embed.register_forward_hook(self._embedded, with_kwargs=True),
        ]
        for block in found.blocks:
            self._hook_block(*block)
        if found.head is not None:
            self._hooks.append(found.head.register_forward_hook(self._scored))
        atexit.register(self._exiting)

    def begin(self, case: str) -> None:
        """Makes the next call the start of a sequence, with this name."""
        self._case, self._fresh = case, True

    def close(self) -> None:
        """Removes the hooks and seals the journal."""
        self._finish(None)

    def __enter__(self) -> "Tap":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error)

    def _exiting(self) -> None:
        # At an interactive prompt, the last exception did not end the program.
        self._finish(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def _finish(self, error: BaseException | None) -> None:
        if not self._hooks:
            return
        atexit.unregister(self._exiting)
        while self._hooks:
            self._hooks.pop().remove()
        failure = self._failure if error is None else f"{type(error).__name__}: {error}"
        if failure is not None:
            self._journal.write("runtime", failure)
        self._journal.write("job", self._job.record())
        self._journal.close()

    def _hello(self, device: torch.device, collective: str) -> None:
        on_gpu = device.type == "cuda"
        hello = {
            "schema": SCHEMA,
            "run_id": "tap",
            "rank": self._rank,
            "world": self._world,
            "host": socket.gethostname(),
            "device": f"GPU-{torch.cuda.get_device_properties(device).uuid}" if on_gpu else "cpu",
            "backend": device.type,
            "collective": str(collective),
            "facts": {"torch": str(torch.__version__)},
        }
        self._journal.write("hello", hello)

    def _called(self, decoder: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._fresh = self._fresh or sites.starts_afresh(decoder, args, kwargs)

    def _returned(self, decoder: Module, args: Any, output: Any) -> None:
        # PyTorch passes no output if the call raised, and the engine may go on to catch that.
        error = sys.exc_info()[1]
        if output is None and error is not None and self._failure is None:
            self._failure = f"a forward pass raised {type(error).__name__}: {error}"

    def _embedded(self, embed: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        ids = local([*args, *kwargs.values()][0])
        if ids.dim() > 1 and min(ids.shape) > 1:
            raise ValueError(f"the tap follows one sequence, but the ids are {list(ids.shape)}")
        if self._fresh:
            self._uses[self._case] += 1
            use = self._uses[self._case]
            self._journal.write("case", {"name": self._case + (f"-{use}" if use > 1 else "")})
            self._fresh, self._end = False, 0
            # The weights may have changed since the last sequence.
            self._pieces.clear()
        self._start, self._end = self._end, self._end + ids.numel()
        self._vocabulary = getattr(embed, "num_embeddings", 0)
        self._journal.write("fed", ids.flatten().tolist())
        if (rows := self._rows(output)) is not None:
            self._trace(self._embed_path, self._start, {"result": sketch(rows)})

    def _rows(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """A row for each traced token of this launch; None if the tensor does not have them."""
        if tensor is None or self._start >= self._limit:
            return None
        rows = local(tensor).reshape(-1, local(tensor).shape[-1])
        return rows[: self._limit - self._start] if len(rows) == self._end - self._start else None

    def _trace(self, path: str, start: int, fields: Mapping[str, object]) -> None:
        self._journal.write("trace", {"module": path, "start": start, **fields})

    def _note_precision(self, dtype: torch.dtype) -> None:
        coarseness = list(PRECISIONS).index(dtype) if dtype in PRECISIONS else 0
        if coarseness > self._precision:
            self._precision = coarseness
            numerics = {"precision": list(PRECISIONS.values())[coarseness], "exact": False}
            self._journal.write("model", {"setup": {"numerics": numerics}})

    def _hook_block(self, path: str, block: Module, closing: Any) -> None:
        seen: dict[str, Any] = {}

        def reducing(tensor: torch.Tensor) -> None:
            if (rows := self._rows(tensor)) is not None:
                seen["partial"] = rows.clone()

        watch = ReduceWatch(reducing)

        def entering(_: Module, args: Any, kwargs: Any) -> None:
            seen.clear()
            rows = self._rows(first_tensor(kwargs.get("hidden_states"), *args))
            seen["input"] = None if rows is None else sketch(rows)
            watch.__enter__()

        def projecting(_: Module, args: Any) -> None:
            seen["closing"] = self._rows(first_tensor(*args))

        def leaving(_: Module, args: Any, output: Any) -> None:
            if seen:
                watch.__exit__(None, None, None)
                if (result := self._rows(first_tensor(output))) is not None:
                    self._note_precision(result.dtype)
                    fields = {"input": seen["input"], "result": sketch(result)}
                    self._trace(
                        path, self._start, fields | self._shard_fields(path, closing, seen, result)
                    )
            seen.clear()

        self._hooks.append(block.register_forward_pre_hook(entering, with_kwargs=True))
        self._hooks.append(block.register_forward_hook(leaving, always_call=True))
        if closing is not None:
            self._hooks.append(closing.register_forward_pre_hook(projecting))

    def _shard_fields(
        self, path: str, closing: Any, seen: dict[str, Any], result: torch.Tensor
    ) -> dict[str, object]:
        """The trace fields that describe this rank's own contribution to the result."""
        fields: dict[str, object] = {}
        partial, weight = seen.get("partial"), getattr(closing, "weight", None)
        reduced = partial is not None and partial.shape == result.shape
        # Some engines add a bias before the all-reduce and some after, so such partials differ.
        if partial is not None and reduced and getattr(closing, "bias", None) is None:
            fields["partial"] = sketch(partial)
        plain = isinstance(weight, torch.Tensor) and weight.dtype in PRECISIONS
        if weight is None or not plain or seen.get("closing") is None:
            return fields
        world = self._world if reduced else 1
        if (path, world) not in self._pieces and len(weight) == result.shape[1]:
            owned = owned_columns(weight, self._rank % world, world)
            if owned is not None and owned[0]:
                self._pieces[path, world] = Pieces(closing, *owned)
        pieces = self._pieces.get((path, world))
        if pieces is not None and (values := pieces.of(seen["closing"])) is not None:
            fields |= {"columns": pieces.edges, "pieces": values}
        return fields

    def _scored(self, _: Module, args: Any, output: Any) -> None:
        logits = first_tensor(output)
        if logits is None or self._end == 0:
            return
        last = local(logits).reshape(-1, local(logits).shape[-1])[-1:]
        # Logits for only one rank's slice of the vocabulary cannot be compared with another run.
        if last.shape[1] < self._vocabulary:
            return
        self._journal.write("likeliest", int(last.argmax()))
        self._journal.write("top", top_logits(last[0]))
        if self._end <= self._limit:
            self._trace("lm_head", self._end - 1, {"result": sketch(last)})
