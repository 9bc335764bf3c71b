"""Counts a captured op's launches as CANN makes them: with the copies that it adds round strided tensors.

The rules are those of contiguous.cpp and aclnn_copy.cpp in CANN's ops-math, for the A2 and A3.
"""

from torch import Tensor
from torch._ops import OpOverload

from ascend_compile.graph_capture.observer import CaptureObserver
from ascend_compile.ops.effects import CallArgs, CallKwargs, arguments_by_name
from ascend_compile.vendor.opaque import CAST
from ascend_compile.vendor.table import hidden_copies, is_copied

_COPIES = (
    "copy_",
    "to",
    "_to_copy",
    "type_as",
    "contiguous",
    "clone",
    "reshape",
    "flatten",
    *(name.partition("::")[2] for name in CAST.names),
)
# These read no values of the tensors that they are given.
_FILLS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
# torch_npu runs these in place, on a copy.
_COPY_THEN_UPDATE = ("masked_fill", "index_put")


class AclObserver(CaptureObserver):
    """Sees each op as aclgraph captures it."""

    def __init__(self, check: bool = False) -> None:
        super().__init__("npu", check)

    def launches_of(
        self, op: OpOverload, args: CallArgs, kwargs: CallKwargs, fresh: list[Tensor], written: list[Tensor]
    ) -> int:
        name, (result, *_) = op._opname, (*written, *fresh)
        if not any(tensor.numel() for tensor in (*fresh, *written)):
            return 0
        if name in _FILLS or op.namespace in ("c10d", "ascend_compile"):  # a generated kernel follows strides
            return 1
        if name in _COPIES:
            source = args[1] if name == "copy_" else args[0]
            steps = (
                not source.is_contiguous(),
                source.dtype != result.dtype,
                name == "copy_" and source.shape != result.shape,
                not result.is_contiguous(),
            )
            return max(sum(steps), 1)
        named = arguments_by_name(op, args, kwargs)
        # A strided tensor that an op updates is copied in, and out again.
        updated = [] if name in ("fill_", "zero_") or "out" in named else written
        copies = hidden_copies(name, named) + sum(is_copied(name, named, tensor) for tensor in updated)
        if name == "where":  # torch_npu first fills a tensor with each number
            return 1 + copies + sum(not isinstance(arg, Tensor) for arg in args)
        return (2 if name in _COPY_THEN_UPDATE else 1) + copies
