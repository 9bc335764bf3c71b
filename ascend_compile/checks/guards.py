"""Guard regions round a kernel's tensors. A stray read of one gives NaN, and a stray write shows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_compile.checks.forward import unwritten

_ALIGNMENT, _WIDEST = 512, 1 << 20


@dataclass(frozen=True)
class Guarded:
    """A tensor on a device, in the middle of a larger buffer."""

    tensor: Tensor
    _buffer: Tensor
    _before: Tensor
    _margin: int

    @classmethod
    def of(cls, values: Tensor, device: torch.device) -> "Guarded":
        """`values` is on the CPU, and starts its storage. Each guard holds a row of it, or a page."""
        widest = min(max(values.stride(), default=1), _WIDEST)
        margin = -(-widest // _ALIGNMENT) * _ALIGNMENT
        memory = torch.empty(0, dtype=values.dtype).set_(values.untyped_storage())
        guard = torch.full([margin], unwritten(values.dtype), dtype=values.dtype)
        buffer = (before := torch.cat([guard, memory, guard])).to(device, copy=True)
        return cls(buffer.as_strided(values.shape, values.stride(), margin), buffer, before, margin)

    @classmethod
    def blank(cls, like: Tensor, device: torch.device) -> "Guarded":
        return cls.of(torch.full(like.shape, unwritten(like.dtype), dtype=like.dtype), device)

    def has_its_guards(self) -> bool:
        ends = slice(self._margin), slice(-self._margin, None)
        return all(same_bits(self._buffer[end], self._before[end]) for end in ends)

    def is_unchanged(self) -> bool:
        return same_bits(self._buffer, self._before)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(x.cpu().contiguous().view(torch.uint8) for x in (a, b)))
