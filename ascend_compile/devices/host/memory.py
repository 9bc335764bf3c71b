"""Memory for a pool's graphs, or for packed weights. A block is reused once its tensor has died."""

import bisect
import ctypes
import mmap
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ascend_compile.graph_capture.inputs import address

_ALIGNMENT, _SEGMENT = 64, 16 << 20


@dataclass
class _Segment:
    memory: mmap.mmap
    whole: Tensor
    taken: list[tuple[int, int]] = field(default_factory=list)
    high_water: int = 0

    def take(self, size: int) -> int | None:
        start = 0
        for begin, end in (*self.taken, (len(self.memory), 0)):
            if begin - start >= size:
                bisect.insort(self.taken, (start, start + size))
                self.high_water = max(self.high_water, start + size)
                return start
            start = end
        return None


class Arena:
    def __init__(self, huge_pages: bool = False) -> None:
        self._huge_pages = huge_pages and Path("/sys/kernel/mm/transparent_hugepage").exists()
        self._segments: list[_Segment] = []

    def size(self) -> int:
        """Pages beyond a segment's high-water mark were never touched, and take no memory."""
        return sum(segment.high_water for segment in self._segments)

    def like(self, tensor: Tensor) -> Tensor:
        """An unwritten tensor with the same layout, whose block is free again when its storage dies."""
        reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = -(-reach * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT
        segment, start = self._take(size)
        block = (ctypes.c_char * size).from_buffer(segment.memory, start)
        weakref.finalize(block, segment.taken.remove, (start, start + size))
        return torch.frombuffer(block, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def holds(self, tensor: Tensor) -> bool:
        return any(0 <= address(tensor) - address(each.whole) < len(each.memory) for each in self._segments)

    def borrow(self, tensor: Tensor) -> Tensor | None:
        """The same memory, without a hold on its block; None for a tensor from elsewhere."""
        for segment in self._segments:
            offset = address(tensor) - address(segment.whole)
            if 0 <= offset < len(segment.memory):
                typed = segment.whole.view(tensor.dtype)
                return typed.as_strided(tensor.shape, tensor.stride(), offset // tensor.element_size())
        return None

    def _take(self, size: int) -> tuple[_Segment, int]:
        for segment in self._segments:
            if (start := segment.take(size)) is not None:
                return segment, start
        memory = mmap.mmap(-1, max(size, _SEGMENT), flags=mmap.MAP_PRIVATE)
        if self._huge_pages:
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._segments.append(_Segment(memory, torch.frombuffer(memory, dtype=torch.uint8)))
        return self._take(size)
