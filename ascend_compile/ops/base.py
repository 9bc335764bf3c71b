"""What an op of ours is: a torch reference, an input generator and a tolerance."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from ascend_compile import tolerances

T = TypeVar("T")
Args = dict[str, Any]
Results = Sequence[Tensor | None]

_UNSCALED = ("bias", "zero", "weight", "scale", "reciprocal", "cos", "sin", "table", "ones")
"""The model's own tensors. Other values in these would cancel or overflow, and leave only rounding."""


@dataclass(frozen=True)
class Layout:
    """A tensor without its values."""

    shape: Sequence[int]
    dtype: torch.dtype = torch.bfloat16
    stride: Sequence[int] | None = None

    def random(self, rng: torch.Generator, spread: float = 1) -> Tensor:
        """The flat storage of such a tensor."""
        reach = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides(), strict=True))
        count = reach if all(self.shape) else 0
        if not self.dtype.is_floating_point:
            return torch.zeros(count, dtype=self.dtype)
        # Drawing every element of a large weight takes seconds. A prime period never lines up with rows.
        period = torch.randn(min(count, 65521), generator=rng).mul(spread).to(self.dtype)
        return period.repeat(math.ceil(count / 65521))[:count]

    def strides(self) -> Sequence[int]:
        return self.stride or torch.empty(self.shape, device="meta").stride()


def default_error(args: Args, got: Results, want: Results) -> float:
    """The worst result's error as a share of its tolerance, so that up to 1 passes."""
    dtypes = (value.dtype for value in args.values() if isinstance(value, Tensor | Layout))
    tolerance, pairs = tolerances.of_a_kernel(dtypes), zip(got, want, strict=True)
    return max(tolerances.share_of(tolerance, a, b) for a, b in pairs if a is not None and b is not None)


class Op:
    """A graph node's target. Every argument goes by name, and the results are always a tuple.

    In a graph, each result has the shape of the node that it replaced: lowering reshapes to that.
    """

    __name__: str

    def __init__(
        self,
        reference: Callable[..., Results],
        examples: Sequence[Args],
        adjust: Callable[[Args], None] | None,
        error: Callable[[Args, Results, Results], float],
    ) -> None:
        functools.update_wrapper(self, reference)
        self.reference = reference
        self.error = error
        self._adjust = adjust
        self._signature = inspect.signature(reference)
        self.examples = [self.bind(**example) for example in examples]

    def __call__(self, **args: object) -> Results:
        return self.reference(**args)

    def __repr__(self) -> str:
        return self.__name__

    def bind(self, **args: object) -> Args:
        bound = self._signature.bind(**args)
        bound.apply_defaults()
        return dict(bound.arguments)

    def generate(
        self, layouts: Mapping[str, Any], device: torch.device, seed: int = 0, scale: float = 1
    ) -> Args:
        """Valid random arguments, with a tensor in place of each Layout.

        `scale` is the size of the activations.
        """
        rng = torch.Generator().manual_seed(seed)
        tensors = {name: value for name, value in layouts.items() if isinstance(value, Layout)}
        args = {
            **layouts,
            **{
                name: layout.random(rng, 1 if name.endswith(_UNSCALED) or len(layout.shape) < 2 else scale)
                for name, layout in tensors.items()
            },
        }
        if self._adjust:
            self._adjust({**args, "layouts": tensors, "rng": rng})
        for name, layout in tensors.items():
            args[name] = args[name].to(device).as_strided(layout.shape, layout.strides())
        return args


def op(
    *examples: Args,
    adjust: Callable[[Args], None] | None = None,
    error: Callable[[Args, Results, Results], float] = default_error,
) -> Callable[[Callable[..., Results]], Op]:
    """Define an op by its reference. `adjust` edits the flat random inputs in place to make them valid."""
    return lambda reference: Op(reference, examples, adjust, error)


def declared_in(modules: Iterable[ModuleType], kind: type[T]) -> list[T]:
    """The rules or kernels that these modules declare, in the order of their source. No other list exists."""
    found = {
        id(value): value for module in modules for value in vars(module).values() if isinstance(value, kind)
    }
    return list(found.values())
