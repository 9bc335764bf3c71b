"""vllm-ascend's LoRA kernels, from `bgmv_*.cpp` and `sgmv_*.cpp` in its csrc/kernels.

They get bare addresses. So they take every tensor for contiguous, and for the dtype that they were built for.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.cann.kernel import as_tensors
from ascend_compile.timing.work import LaunchedTensor

_BLOCK_BYTES = 32
"""`DataCopy` moves whole blocks, and drops the rest of a row."""


@dataclass(frozen=True)
class LoraCall:
    """Multiplies each row of `x` by its adapter's matrix. A row with a negative adapter is left alone."""

    x: Descriptor
    first_weight: Descriptor
    adapters: Descriptor
    lengths: Descriptor | None
    """With these, an adapter is for a run of rows. Without, it is for one."""
    y: Descriptor
    scale: float = 1
    added: Descriptor | None = None

    def operands(self) -> list[tuple[int, LaunchedTensor]]:
        return [each.operand() for each in (self.x, self.first_weight, self.y, self.added) if each]

    def compute(self) -> None:
        weight = self.first_weight
        if self.added:
            rank = weight.sizes[1]
            require(rank in (8, 16, 32, 64), f"the rank is {rank}, and must be 8, 16, 32 or 64")
        width = (self.y if self.added else self.x).sizes[1]
        require(width * weight.dtype.itemsize % _BLOCK_BYTES == 0, f"{width} columns are not whole blocks")
        x, y, adapters = as_tensors(self.x), as_tensors(self.y), self._adapter_of_each_row()
        for adapter in adapters[adapters >= 0].unique().tolist():
            rows = adapters == adapter
            matrix = as_tensors(replace(weight, address=weight.address + adapter * weight.nbytes))
            product = x[rows].float() @ matrix.float().T * self.scale
            y[rows] = (product + as_tensors(self.added)[rows] if self.added else product).to(y.dtype)

    def _adapter_of_each_row(self) -> Tensor:
        adapters: Tensor = as_tensors(self.adapters)
        if not self.lengths:
            return adapters
        ends = as_tensors(self.lengths).cumsum(0)
        runs = torch.searchsorted(ends, torch.arange(self.x.sizes[0]), right=True)
        return torch.cat([adapters[: len(ends)], torch.tensor([-1])])[runs]


def _matrix(address: int, rows: int, columns: int, dtype: torch.dtype, pitch: int = 0) -> Descriptor:
    return Descriptor([rows, columns], [pitch or columns, 1], dtype, address)


def _integers(address: int, count: int) -> Descriptor:
    return Descriptor([count], [1], torch.int64, address)


def _sgmv_shrink(
    dtype: torch.dtype, x: int, weight: int, adapters: int, count: int, lengths: int, runs: int, y: int,
    rows: int, rows_per_core: int, hidden: int, rank: int, scale: float,
) -> LoraCall:  # fmt: skip
    return LoraCall(
        _matrix(x, rows, hidden, dtype),
        _matrix(weight, rank, hidden, dtype),
        _integers(adapters, count),
        _integers(lengths, runs),
        _matrix(y, rows, rank, torch.float32),
        scale,
    )


def _sgmv_expand(
    dtype: torch.dtype, x: int, weight: int, adapters: int, count: int, lengths: int, runs: int, y_in: int,
    y_out: int, rows: int, rows_per_core: int, rank: int, width: int, offset: int, full_width: int,
) -> LoraCall:  # fmt: skip
    added, y = (_matrix(at + offset * dtype.itemsize, rows, width, dtype, full_width) for at in (y_in, y_out))
    return LoraCall(
        _matrix(x, rows, rank, torch.float32),
        _matrix(weight, width, rank, dtype),
        _integers(adapters, count),
        _integers(lengths, runs),
        y,
        added=added,
    )


def _by_row(sgmv: Callable[..., LoraCall], dtype: torch.dtype, *args: float) -> LoraCall:
    """A bgmv kernel has its sgmv kernel's parameters, less the lengths and their count."""
    return replace(sgmv(dtype, *args[:4], 0, 0, *args[4:]), lengths=None)


KERNELS: dict[str, tuple[str, Callable[..., LoraCall]]] = {
    f"{name}_{type_name}": (layout, functools.partial(decode, dtype))
    for name, layout, decode in (
        ("sgmv_shrink", "PPPIPIPIIIIf", _sgmv_shrink),
        ("bgmv_shrink", "PPPIPIIIIf", functools.partial(_by_row, _sgmv_shrink)),
        ("sgmv_expand", "PPPIPIPPIIIIII", _sgmv_expand),
        ("bgmv_expand", "PPPIPPIIIIII", functools.partial(_by_row, _sgmv_expand)),
    )
    for type_name, dtype in (("half", torch.float16), ("bfloat16_t", torch.bfloat16))
}
"""Each kernel's parameters, as `struct` spells them, and what makes a call of their values."""
