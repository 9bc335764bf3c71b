"""Tensors computed from one weight, such as a packed copy, that follow the weight when it changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ascend_compile.graph_capture.inputs import signature


class WeightVersions(Protocol):
    """Tells when a weight has changed."""

    sees_every_write: bool

    def version(self, weight: Tensor) -> Any:
        """A value that changes when the weight does; None if this weight cannot be followed."""

    def untouched(self, weights: Sequence[Tensor]) -> bool:
        """Whether no weight has changed since its version was last taken. This is quicker than `version`."""


class TorchVersions:
    """Sees writes to the tensor and its views, but not writes through `.data`."""

    sees_every_write = False

    def version(self, weight: Tensor) -> Any:
        return signature(weight), 0 if weight.is_inference() else weight._version

    def untouched(self, weights: Sequence[Tensor]) -> bool:
        return not weights


@dataclass
class _Derived:
    """One derived tensor, its recipe, and the version of the weight that it came from."""

    compute: Callable[[Tensor], Tensor]
    value: Tensor
    version: Any


class DerivedWeights:
    """Keeps each derived tensor at one address, and recomputes it in place."""

    def __init__(self, weight_versions: WeightVersions, keep: Callable[[Tensor], Tensor]) -> None:
        self._versions, self._keep = weight_versions, keep
        self._by_weight: Any = WeakIdKeyDictionary()

    def get(self, weight: Tensor, recipe: str, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """The value as of the last `refresh`. Its address stays the same, so graphs may read it."""
        known = self._by_weight.setdefault(weight, {})
        if recipe not in known:
            with torch.inference_mode():
                known[recipe] = _Derived(compute, self._keep(compute(weight)), self._versions.version(weight))
        return known[recipe].value

    def weights(self) -> list[Tensor]:
        return list(self._by_weight)

    def refresh(self, everything: bool = False) -> int:
        """Recompute what has gone stale, and return how many values that was."""
        count = 0
        for weight, known in list(self._by_weight.items()):
            version = self._versions.version(weight)
            for derived in known.values():
                if everything or version is None or version != derived.version:
                    with torch.inference_mode():
                        fresh = derived.compute(weight)
                        fits = (fresh.shape, fresh.dtype) == (derived.value.shape, derived.value.dtype)
                        derived.value = derived.value.copy_(fresh) if fits else fresh
                    derived.version = self._versions.version(weight)
                    count += 1
        return count
