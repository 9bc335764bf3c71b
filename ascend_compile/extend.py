"""The public API with which another package adds a fusion: an op, a rule and a kernel.

docs/extending.md is its manual. Every name in `__all__` keeps working in later releases.
"""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace

from ascend_compile import ops as _ops
from ascend_compile.fx.nodes import arguments, op_name, results
from ascend_compile.fx.nodes import val as example
from ascend_compile.ops import Layout, Op, Results, op
from ascend_compile.ops import kernel as _kernels
from ascend_compile.ops.kernel import require
from ascend_compile.passes.matching import operands
from ascend_compile.passes.rule import fuse, producer, rewrite

__all__ = [
    "Layout",
    "arguments",
    "example",
    "fuse",
    "kernel",
    "op",
    "op_name",
    "operands",
    "ops",
    "producer",
    "require",
    "results",
    "rewrite",
]

ops = SimpleNamespace(
    rms_norm=_ops.rms_norm, add_rms_norm=_ops.add_rms_norm, swiglu=_ops.swiglu, linear=_ops.linear
)
"""The ops of ours that an extension may build on, or give a kernel of its own."""


def kernel(
    op: Op,
    *,
    device: str,
    chips: Collection[str] = (),
    limits: Sequence[_kernels.Limit] = (),
    batch_invariant: bool = True,
) -> Callable[[Callable[..., Results]], _kernels.Kernel]:
    """Declares a function as the way to run `op` on `device`, which is `ascend` or `host`."""
    return _kernels.kernel(op, device=device, chips=chips, limits=limits, batch_invariant=batch_invariant)
