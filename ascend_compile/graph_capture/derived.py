"""Tensors computed from one weight, such as a packed copy, that follow the weight when it changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ascend_compile.graph_capture.inputs import signature


class WeightStamps(Protocol):
    sees_every_write: bool

    def stamp(self, weight: Tensor) -> Any:
        """A value that changes when the weight does; None if this weight cannot be followed."""

    def untouched(self, weights: Sequence[Tensor]) -> bool:
        """A quick way to know that no stamp has changed, for a caller who alone takes their stamps."""


class VersionStamps:
    """Sees writes to the tensor and its views, but not writes through `.data`."""

    sees_every_write = False

    def stamp(self, weight: Tensor) -> Any:
        return signature(weight), 0 if weight.is_inference() else weight._version

    def untouched(self, weights: Sequence[Tensor]) -> bool:
        return not weights


@dataclass
class _Derived:
    compute: Callable[[Tensor], Tensor]
    value: Tensor
    stamp: Any


class DerivedWeights:
    def __init__(self, stamps: WeightStamps, keep: Callable[[Tensor], Tensor]) -> None:
        self._stamps, self._keep = stamps, keep
        self._by_weight: Any = WeakIdKeyDictionary()

    def get(self, weight: Tensor, recipe: str, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """The value as of the last `refresh`. Its address stays the same, so graphs may read it."""
        known = self._by_weight.setdefault(weight, {})
        if recipe not in known:
            with torch.inference_mode():
                known[recipe] = _Derived(compute, self._keep(compute(weight)), self._stamps.stamp(weight))
        return known[recipe].value

    def weights(self) -> list[Tensor]:
        return list(self._by_weight)

    def refresh(self, everything: bool = False) -> int:
        """Recompute what has gone stale, and return how many values that was."""
        count = 0
        for weight, known in list(self._by_weight.items()):
            stamp = self._stamps.stamp(weight)
            for derived in known.values():
                if everything or stamp is None or stamp != derived.stamp:
                    with torch.inference_mode():
                        fresh = derived.compute(weight)
                        fits = (fresh.shape, fresh.dtype) == (derived.value.shape, derived.value.dtype)
                        derived.value = derived.value.copy_(fresh) if fits else fresh
                    derived.stamp = self._stamps.stamp(weight)
                    count += 1
        return count
