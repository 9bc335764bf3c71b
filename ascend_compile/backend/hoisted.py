"""The values that `passes/folds.py` has hoisted out of a model's graphs.

They are computed anew for every step, so it does not matter who has written to a weight since the last.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ascend_compile.passes.folds import Hoisted, Stage

_BLOCK_ELEMENTS = 1 << 20
"""Enough for the norms of a large model, so that one block serves it."""


@dataclass
class _Block:
    """The results of one sequence of stages, side by side, for weights of one dtype."""

    stages: Sequence[Stage]
    memory: Tensor
    weights: list[Tensor] = field(default_factory=list)
    used: int = 0

    def compute(self) -> None:
        rows = [weight if weight.ndim == 1 else weight.flatten() for weight in self.weights]
        _compute(torch.cat(rows), self.stages, self.memory[: self.used])


class HoistedValues:
    """Keeps each value at one address, so that graphs may read it, and computes a block in two launches."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[Sequence[Stage], torch.dtype], list[_Block]] = {}
        self._values: dict[tuple[int, Sequence[Stage], Sequence[int]], Tensor] = {}
        """By the id of the weight, which its block keeps alive."""
        self._are_current = False
        self._watched: list[tuple[Tensor, Tensor]] | None = None

    @torch.inference_mode()
    def get(self, weight: Tensor, how: Hoisted) -> Tensor:
        is_new = (key := (id(weight), how.stages, how.shape)) not in self._values
        if is_new:
            self._values[key] = self._place(weight, how.stages).view(how.shape)
        if is_new or not self._are_current:
            _compute(weight.reshape(how.shape), how.stages, self._values[key])
        return self._values[key]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Surrounds a step or a capture. Outside one, each value is computed whenever it is asked for."""
        with torch.inference_mode():
            for block in self._every_block():
                block.compute()
        before, self._are_current = self._are_current, True
        try:
            yield
        finally:
            self._are_current = before

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[Tensor]]:
        """When the block ends, the list has each weight whose values changed in it, by whatever means."""
        changed: list[Tensor] = []
        self._watched = watched = [(weight, _bits(weight)) for weight in self.weights()]
        try:
            yield changed
        finally:
            self._watched = None
        changed += [weight for weight, bits in watched if not bits.equal(_bits(weight))]

    def weights(self) -> list[Tensor]:
        return [weight for block in self._every_block() for weight in block.weights]

    def clear(self) -> None:
        """Lets go of the weights. No graph that reads a value may replay afterwards."""
        self._blocks.clear()
        self._values.clear()

    def _every_block(self) -> Iterator[_Block]:
        return (block for blocks in self._blocks.values() for block in blocks)

    def _place(self, weight: Tensor, stages: Sequence[Stage]) -> Tensor:
        blocks, size = self._blocks.setdefault((stages, weight.dtype), []), weight.numel()
        if not blocks or blocks[-1].used + size > len(blocks[-1].memory):
            dtype = getattr(torch, stages[-1].dtype)
            blocks.append(_Block(stages, weight.new_empty(max(size, _BLOCK_ELEMENTS), dtype=dtype)))
        block = blocks[-1]
        block.weights.append(weight)
        if self._watched is not None:
            self._watched.append((weight, _bits(weight)))
        block.used += size
        return block.memory[block.used - size : block.used]


def _bits(weight: Tensor) -> Tensor:
    return weight.to("cpu", copy=True).flatten().view(torch.uint8)


def _compute(x: Tensor, stages: Sequence[Stage], out: Tensor) -> Tensor:
    *first, last = stages
    for op, number, dtype in first:
        x = x.to(getattr(torch, dtype)) if op == "to" else getattr(torch, op)(x, number)
    return out.copy_(x) if last.op == "to" else getattr(torch, last.op)(x, last.number, out=out)
