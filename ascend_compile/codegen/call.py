"""The torch op that stands for a generated kernel in a graph, and what a device provides for it."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ascend_compile.codegen.program import READ, RowProgram, parse
from ascend_compile.ops.kernel import Kernel

LIBRARY = torch.library.Library("ascend_compile", "DEF")
LIBRARY.define(
    "rows(Tensor[] inputs, Tensor(a!)[] caches, str program, int buffer_bytes, int cores) -> Tensor[]"
)
ROWS = torch.ops.ascend_compile.rows.default
"""Runs a row program for each token, on a chip with such cores. Each result is a matrix."""


class Generator(Protocol):
    """A device's maker of kernels, as the pass sees it."""

    buffer_bytes: int
    launcher_cost: int
    """The CPU time of one launch of such a kernel, in launches of a plain op."""

    @property
    def version(self) -> str | None:
        """That of triton-ascend, if it is installed."""

    @property
    def cores(self) -> int: ...

    def tiling(self, program: RowProgram) -> Hashable:
        """How the program is cut to fit the device, which sets the order of its sums. May raise Declined."""

    def has_tiles(self, program: RowProgram, tokens: int) -> bool:
        """Whether a batch of this size could take several tokens at once."""

    def samples(self) -> Sequence[Kernel]:
        """Generated kernels for a few of our ops, for `doctor` to try."""


def token_counts(program: RowProgram, inputs: Sequence[Tensor]) -> list[Any]:
    """By each input that has a row for each token."""
    given = zip(program.of_kind(*READ), inputs, strict=True)
    return [x.numel() // operand.width for operand, x in given if operand.kind == "rows"]


def new_results(program: RowProgram, like: Tensor, tokens: Any) -> list[Tensor]:
    return [
        like.new_empty((tokens, result.width), dtype=getattr(torch, result.dtype))
        for result in program.of_kind("result")
    ]


@torch.library.register_fake(ROWS, lib=LIBRARY)
def _fake(
    inputs: list[Tensor], caches: list[Tensor], program: str, buffer_bytes: int, cores: int
) -> list[Tensor]:
    return new_results(parse(program), inputs[0], token_counts(parse(program), inputs)[0])
