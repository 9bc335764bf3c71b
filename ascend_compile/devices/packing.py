"""Copies of weights in a layout of the device's own, for the opt-in rule `pack_weights`.

They are the only values of a weight that outlast a step. No copy can follow a write through a raw pointer,
which is why the rule is no default.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ascend_compile.graph_capture.inputs import signature


@dataclass
class _Copy:
    """A packed tensor, and the version of the weight that it came from."""

    value: Tensor
    version: object


class PackedWeights:
    """Keeps each copy at one address, so that graphs may read it, and packs it again in place."""

    def __init__(
        self, pack: Callable[[Tensor], Tensor], keep: Callable[[Tensor], Tensor], may_mark: bool
    ) -> None:
        """`keep` moves a copy to where it stays. `may_mark` allows the marks that `_version` describes."""
        self._pack, self._keep, self._may_mark = pack, keep, may_mark
        self._copies = WeakIdKeyDictionary()

    def get(self, weight: Tensor) -> Tensor:
        """The copy as of the last `refresh`."""
        if weight not in self._copies:
            with torch.inference_mode():
                self._copies[weight] = _Copy(self._keep(self._pack(weight)), self._version(weight))
        return self._copies[weight].value

    def weights(self) -> list[Tensor]:
        return list(self._copies)

    def refresh(self) -> int:
        """Packs again each weight that has changed, and returns how many that was."""
        count = 0
        for weight, copy in list(self._copies.items()):
            if (version := self._version(weight)) is None or version != copy.version:
                with torch.inference_mode():
                    fresh = self._pack(weight)
                    fits = (fresh.shape, fresh.dtype) == (copy.value.shape, copy.value.dtype)
                    copy.value = copy.value.copy_(fresh) if fits else fresh
                copy.version = self._version(weight)
                count += 1
        return count

    def _version(self, weight: Tensor) -> object:
        """A value that changes when the weight does; None if this weight cannot be followed.

        torch's counter misses a write through `.data`. So a lazy clone marks the storage copy-on-write, and
        torch clears that mark before any write. The clone is dropped at once, so nothing is ever copied and
        the address stays. A marked storage cannot be resized, which an engine's weights can bear and a
        user's cannot.
        """
        storage: Any = weight.untyped_storage()
        if self._may_mark and not is_marked(weight):
            if not storage.resizable() or storage.is_shared():
                return None  # a file, NumPy or another process can write to it
            torch._lazy_clone(weight.detach())
            storage.ascend_compile_epoch = object()  # on the storage, which other compilations may share
        counter = 0 if weight.is_inference() else weight._version
        return signature(weight), counter, getattr(storage, "ascend_compile_epoch", None)


is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether torch has not written to a weight since its copy was made, where marks are allowed."""
