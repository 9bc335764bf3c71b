"""The contract between the rules, which make our ops, and a device, which runs them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from ascend_compile.ops.base import Args, Op, Results


class Declined(Exception):
    """A rewrite that nearly matched does not apply. The message becomes the remark's reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


@dataclass(frozen=True)
class Site:
    """What is known about one use of an op, beyond its arguments' shapes."""

    tokens: tuple[int, int] | None = None
    """The least and the most that any symbolic size can be."""
    weights: Collection[str] = ()
    """Arguments from which values can be derived ahead of time, for free."""


@dataclass(frozen=True)
class Kernel:
    """One way to run an op. `run` is plain torch code: it is traced to lower, and called to check."""

    name: str
    op: Op
    run: Callable[..., Results]
    limits: Callable[[Args, Site], None]
    """Raises Declined outside the kernel's limits."""
    covers: Callable[[Args], bool] = lambda args: True
    """Which variants of the op this kernel is for."""
    confirmed: bool = True
    """False where the kernel's meaning is inferred, so that only a passed self-check allows its use."""
    installed: bool = True
    """False in a preview of another machine, where our op stays in the graph to stand for the kernel."""


class Target(Protocol):
    def offers(self, op: Op) -> bool:
        """Whether there is a kernel for any variant of `op`."""

    def select(self, op: Op, args: Args, site: Site) -> Kernel:
        """The kernel for this use, or Declined."""

    def is_best_kernel(self, target: Any) -> bool:
        """Whether a torch op is already one device kernel that we cannot improve on."""
