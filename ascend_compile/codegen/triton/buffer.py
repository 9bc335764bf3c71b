"""Estimates how much of the unified buffer a kernel needs. Tests hold it against the vendor's compiler."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_SCRATCH_BLOCKS = 2
"""The compiler makes blocks of its own, for a broadcast, a reduction or the steps of a sigmoid."""


class BufferUse(NamedTuple):
    """One step of a kernel: the block that it makes, if any, and those that it reads."""

    name: Hashable | None
    size: int
    reads: Sequence[Hashable]
    is_transfer: bool = False
    """Whether it is a load or a store."""


def peak_bytes(uses: Sequence[BufferUse], is_doubled: bool) -> int:
    """With `is_doubled`, each transfer has two buffers to itself: one fills while the other is in use."""
    last_read = {name: i for i, use in enumerate(uses) for name in use.reads}
    released: Counter[int] = Counter()
    live = peak = 0
    for i, use in enumerate(uses):
        if not (is_doubled and use.is_transfer):
            live += use.size
            released[max(last_read.get(use.name, i), i)] += use.size
        peak = max(peak, live)
        live -= released[i]
    transfers = sum(2 * use.size for use in uses if is_doubled and use.is_transfer)
    return transfers + peak + _SCRATCH_BLOCKS * max(use.size for use in uses)
