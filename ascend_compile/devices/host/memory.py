"""Memory for a pool's graphs, or for packed weights. A block is reused once its tensor has died."""

import bisect
import ctypes
import mmap
import weakref
from pathlib import Path

import torch
from torch import Tensor

from ascend_compile.graph_capture.inputs import address, reach

_ALIGNMENT, _SMALLEST_SEGMENT, _MOST_SPARE = 64, 16 << 20, 1 << 30


class Region(mmap.mmap):
    """One mapping. It lives as long as a tensor or a graph uses it."""

    start: int
    taken: list[tuple[int, int]]
    high_water = 0

    def take(self, size: int) -> int | None:
        start = 0
        for begin, end in (*self.taken, (len(self), 0)):
            if begin - start >= size:
                bisect.insort(self.taken, (start, start + size))
                self.high_water = max(self.high_water, start + size)
                return start
            start = end
        return None


class Arena:
    """Hands out blocks of large mappings, as a device's graph pool does."""

    def __init__(self, huge_pages: bool = False) -> None:
        self._huge_pages = huge_pages and Path("/sys/kernel/mm/transparent_hugepage").exists()
        self._segments: weakref.WeakKeyDictionary[Region, None] = weakref.WeakKeyDictionary()

    def size(self) -> int:
        """Pages beyond a segment's high-water mark were never touched, and take no memory."""
        return sum(segment.high_water for segment in self._segments)

    def like(self, tensor: Tensor) -> Tensor:
        """An unwritten tensor with the same layout, whose block is free again when its storage dies."""
        size = -(-reach(tensor) // _ALIGNMENT) * _ALIGNMENT
        segment, start = self._take(size)
        block = (ctypes.c_char * size).from_buffer(segment, start)
        weakref.finalize(block, segment.taken.remove, (start, start + size))
        return torch.frombuffer(block, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def segment_of(self, tensor: Tensor) -> Region | None:
        place = address(tensor)
        return next((each for each in self._segments if 0 <= place - each.start < len(each)), None)

    def weak_ref(self, tensor: Tensor) -> Tensor | None:
        """The same memory, without a hold on its block; None for a tensor from elsewhere."""
        if (segment := self.segment_of(tensor)) is None:
            return None
        offset = (address(tensor) - segment.start) // tensor.element_size()
        return torch.frombuffer(segment, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def _take(self, size: int) -> tuple[Region, int]:
        for segment in self._segments:
            if (start := segment.take(size)) is not None:
                return segment, start
        # Each is far larger than what it is made for, so that the next, larger graph uses the same pages.
        segment = Region(
            -1, max(size + min(3 * size, _MOST_SPARE), _SMALLEST_SEGMENT), flags=mmap.MAP_PRIVATE
        )
        segment.start, segment.taken = ctypes.addressof(ctypes.c_char.from_buffer(segment)), []
        if self._huge_pages:
            segment.madvise(mmap.MADV_HUGEPAGE)
        self._segments[segment] = None
        return self._take(size)
