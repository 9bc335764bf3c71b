"""The contract between the rules, which make our ops, and a device, which runs them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch._ops import OpOverload

from ascend_compile.ops.base import Args, Op, Results
from ascend_compile.report import Refusal

UNSET_BATCH_INVARIANCE = "Unset VLLM_BATCH_INVARIANT, if results may depend on the batch."


class Declined(Exception):
    """A rewrite that nearly matched does not apply. It takes the fields of a `Refusal`."""

    @property
    def refusal(self) -> Refusal:
        return Refusal(*self.args)

    def __str__(self) -> str:
        return self.refusal.reason


def require(condition: object, reason: str, advice: str | None = None) -> None:
    if not condition:
        raise Declined(reason, advice)


@dataclass(frozen=True)
class Site:
    """What is known about one use of an op, beyond its arguments' shapes."""

    tokens: tuple[int, int] | None = None
    """The least and the most that any symbolic size can be."""
    weights: Collection[str] = ()
    """The arguments that are weights whose arithmetic can be hoisted, or which can be packed."""
    chip: str | None = None


Limit = Callable[[Args, Site], None]
"""Raises Declined if a kernel cannot take these arguments, whose tensors have shapes but no values."""


@dataclass(frozen=True)
class Kernel:
    """One way to run an op on one kind of device."""

    op: Op
    run: Callable[..., Results]
    """Plain torch code that takes the op's arguments by name.

    Lowering traces it, and the self-check calls it.
    """
    device: str
    name: str
    """Reports show it. A name of the form `namespace::op` is a torch op, which must be installed."""
    chips: Collection[str] = ()
    """The Ascend chips that have it. Empty stands for all."""
    limits: Sequence[Limit] = ()
    covers: Callable[[Args], bool] = lambda args: True
    """Says which variants of the op this kernel is for."""
    confirmed: bool = True
    """False where the kernel's meaning is inferred, so that only a passed self-check allows its use."""
    batch_invariant: bool = True
    """Whether a row's result is the same in every batch."""
    installed: bool = True
    """False in a preview of another machine, where our op stays in the graph to stand for the kernel."""


def kernel(
    op: Op, *, device: str, name: str | None = None, **facts: Any
) -> Callable[[Callable[..., Results]], Kernel]:
    """Declares a function as a kernel for `op`. `facts` are other fields of `Kernel`."""
    return lambda run: Kernel(op, run, device, name or f"{run.__module__}.{run.__name__}", **facts)


class Target(Protocol):
    """A device, as the rules see it."""

    def offers(self, op: Op) -> bool:
        """Whether there is a kernel for any variant of `op`."""

    def select(self, op: Op, args: Args, site: Site) -> Kernel:
        """The kernel for this use, or Declined."""

    def is_best_kernel(self, op: Op, target: OpOverload) -> bool:
        """Whether the torch op `target` already runs `op` as one kernel that we cannot improve on."""
