"""Module hooks that add each site's tensors to the step that is being recorded. They only read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .recorder import Recorder
from .shard import Pieces
from .sites import HEAD, Block, Sites
from .step import Step, batch_elements


def activations(*values: Any) -> list[Tensor]:
    """The floating-point tensors among a module's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += [it for it in value if isinstance(it, Tensor) and it.is_floating_point()]
        elif isinstance(value, Tensor) and value.is_floating_point():
            found.append(value)
    return found


def first_activation(*values: Any) -> Tensor | None:
    return next(iter(activations(*values)), None)


@dataclass
class OpenBlock:
    """What a block has shown so far. It stays open until the next norm, which may do its sum."""

    block: Block
    step: Step
    returned: bool = False
    closing_input: Tensor | None = None
    partial: Tensor | None = None
    output: Tensor | None = None
    deferred_sum: Tensor | None = None


class Hooks:
    """With `pieces`, it also records what `diff` needs to compare two different shardings."""

    def __init__(self, sites: Sites, recorder: Recorder, pieces: bool) -> None:
        self._recorder, self._sites, self._with_pieces = recorder, sites, pieces
        self._open: OpenBlock | None = None
        self._pieces: dict[tuple[str, int], Pieces | None] = {}
        self.handles: list[Any] = []
        for index, block in enumerate(sites.blocks):
            self._after(block.norm, partial(self._normed, index, block.path))
            self._before(block.module, partial(self._entering, index, block))
            if pieces or not block.is_mlp:
                self._before(block.closing, self._projecting)
            self._after(block.module, self._leaving)
            self._before(block.post_norm, partial(self._post_normalizing, index, block.path))
        if recorder.stage.index > 0:
            self._before(sites.blocks[0].norm, self._receiving)
        self._after(sites.final_norm, partial(self._normed, len(sites.blocks), HEAD))
        self.reducing = recorder.guarded(self._reducing)

    def _while_recording(self, hook: Callable[..., None]) -> Callable[..., None]:
        recorder, guarded = self._recorder, self._recorder.guarded(hook)

        def call(_: Module, *seen: Any) -> None:
            if recorder.step is not None:
                guarded(recorder.step, *seen)

        return call

    def _before(self, module: Module | None, hook: Callable[..., None]) -> None:
        if module is not None:
            hook = self._while_recording(hook)
            self.handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _after(self, module: Module | None, hook: Callable[..., None]) -> None:
        if module is not None:
            hook = self._while_recording(hook)
            self.handles.append(module.register_forward_hook(hook, with_kwargs=True))

    def remove(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def forget_weights(self) -> None:
        self._pieces.clear()

    def _add_shared(self, step: Step, index: int, path: str, name: str, tensor: Any) -> None:
        """Adds a tensor that every rank should have the same copy of."""
        # A large tensor is written at once, before the engine can change it, and so needs no copy.
        is_large = tensor is not None and 2 * tensor.numel() >= batch_elements(tensor)
        if (rows := step.rows(tensor, copy=not is_large)) is not None:
            step.add_sketches(path, name, rows)
            if self._recorder.keeps_rows(index):
                step.add_rows(path, name, rows)
            if is_large:
                step.flush()

    def add_embedding(self, output: Tensor | None) -> None:
        """The first norm's input is the embedding, so this is only for a decoder without norms."""
        step = self._recorder.step
        if step and not self._sites.blocks[0].norm and (rows := step.rows(output)) is not None:
            step.add_sketches(self._sites.embed_path, "result", rows)

    def add_hand_over(self, step: Step, block: Block, tensors: list[Tensor]) -> None:
        """A stage passes on the residual, and may leave its last result for the next to add."""
        rows = [it for it in map(step.rows, tensors) if it is not None]
        if rows:
            step.add_sketches(
                block.path, "handed_over", torch.stack(rows).sum(0, dtype=torch.float32)
            )

    def _receiving(self, step: Step, args: Any, kwargs: Any) -> None:
        self.add_hand_over(step, self._sites.blocks[0], activations(*args, *kwargs.values()))

    def _normed(self, index: int, path: str, step: Step, args: Any, kwargs: Any, out: Any) -> None:
        self.close_block()
        given, returned = activations(*args, *kwargs.values()), activations(out)
        if not given or not returned:
            return
        # A norm may do the residual addition too, and then it usually returns the sum.
        if len(returned) > 1:
            residual = returned[1]
        elif len(given) > 1 and given[0].shape == given[1].shape:
            residual = given[0] + given[1]
        else:
            residual = given[0]
        self._add_shared(step, index, path, "residual", residual)
        if path == HEAD:
            self._add_shared(step, index, path, "input", returned[0])

    def _post_normalizing(self, index: int, path: str, step: Step, args: Any, kwargs: Any) -> None:
        given = first_activation(*args, *kwargs.values())
        self._add_shared(step, index, path, "post_norm_input", given)

    def _entering(self, index: int, block: Block, step: Step, args: Any, kwargs: Any) -> None:
        self.close_block()
        given = first_activation(kwargs.get("hidden_states"), *args, *kwargs.values())
        self._add_shared(step, index, block.path, "input", given)
        self._open = OpenBlock(block, step)

    def _projecting(self, step: Step, args: Any, kwargs: Any) -> None:
        if (seen := self._open) is not None:
            given = first_activation(*args, *kwargs.values())
            seen.closing_input = step.rows(given, copy=not seen.block.is_mlp)

    def _reducing(self, tensor: Tensor) -> Callable[[Tensor], None] | None:
        seen = self._open
        if seen is None or seen.step is not self._recorder.step:
            return None
        rows = seen.step.rows(tensor)
        if not seen.returned:
            seen.partial = seen.partial if rows is None else rows
            return None
        # After the block, only a sum of exactly what it returned is the block's own.
        if seen.partial is not None or rows is None or seen.output is None:
            return None
        if rows.shape != seen.output.shape or not torch.equal(rows.float(), seen.output.float()):
            return None

        def reduced(result: Tensor) -> None:
            seen.deferred_sum = seen.step.rows(result)

        return self._recorder.guarded(reduced)

    def _leaving(self, step: Step, args: Any, kwargs: Any, output: Any) -> None:
        if (seen := self._open) is not None:
            seen.returned, seen.output = True, step.rows(first_activation(output))

    def close_block(self) -> None:
        seen, self._open = self._open, None
        if seen is None or seen.step is not self._recorder.step or seen.output is None:
            return
        path, step = seen.block.path, seen.step
        if seen.partial is not None and seen.partial.shape == seen.output.shape:
            tensors = {"partial": seen.partial, "result": seen.output}
        elif seen.deferred_sum is not None:
            tensors = {"partial": seen.output, "result": seen.deferred_sum}
        else:
            tensors = {"output": seen.output}
        for name, rows in tensors.items():
            step.add_sketches(path, name, rows)
        if seen.closing_input is None:
            return
        if not seen.block.is_mlp:
            step.add_rows(path, "heads", seen.closing_input)
        if self._with_pieces:
            world = self._recorder.world if "partial" in tensors else 1
            if (path, world) not in self._pieces:
                hidden, rank = seen.output.shape[1], self._recorder.rank % world
                self._pieces[path, world] = Pieces.create(seen.block.closing, hidden, rank, world)
            pieces = self._pieces[path, world]
            if pieces is not None and (values := pieces.of(seen.closing_input)) is not None:
                step.add_rows(path, "pieces", values, pieces.edges)
