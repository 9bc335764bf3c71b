"""What a graph's inputs were at capture, to compare with what they are at each replay."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_FIELDS = ("address", "shape", "strides", "dtype")


def _address_in_older_torch(tensor: Tensor) -> int:
    return torch._C._data_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()  # type: ignore[attr-defined]


address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_in_older_torch)
"""`data_ptr()` would count as a write to a watched weight."""


def signature(value: object) -> object:
    if isinstance(value, Tensor):
        return address(value), value.shape, value.stride(), value.dtype
    return value


def overlap(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether any of `some` may share memory with any of `others`, even through another storage object."""
    if not some or not others:
        return False
    spans = sorted([*(_span(x, 0) for x in some), *(_span(x, 1) for x in others)])
    ends = [0, 0]
    for start, end, side in spans:
        if start < min(end, ends[1 - side]):
            return True
        ends[side] = max(ends[side], end)
    return False


def _span(tensor: Tensor, side: int) -> tuple[int, int, int]:
    start = address(tensor) - int(tensor.storage_offset()) * tensor.element_size()
    return start, start + tensor.untyped_storage().nbytes(), side


def reach(tensor: Tensor) -> int:
    """The bytes from the tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor without the repeats of an expanded dimension, which `copy_` refuses to write."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def difference(then: object, now: object) -> str:
    if now is None and isinstance(then, tuple):
        return "is gone"
    if not (isinstance(then, tuple) and isinstance(now, tuple)):
        return f"was {then!r} at capture and is now {now!r}"

    def show(field: str, value: Any) -> str:
        return hex(value) if field == "address" else str(list(value) if isinstance(value, tuple) else value)

    changes = zip(_FIELDS, then, now, strict=True)
    return "changed its " + " and ".join(
        f"{f} from {show(f, a)} to {show(f, b)}" for f, a, b in changes if a != b
    )


class FrozenInputs:
    """Remembers the addresses and layouts of some values, to name those that later differ."""

    def __init__(self, names: Sequence[str], values: Iterable[object]) -> None:
        self._names = names
        self._signatures = list(map(signature, values))

    def changes(self, values: Iterable[object]) -> list[str]:
        now = list(map(signature, values))
        if now == self._signatures:
            return []
        rows = zip(self._names, self._signatures, now, strict=True)
        return [f"{name} {difference(before, after)}" for name, before, after in rows if before != after]
