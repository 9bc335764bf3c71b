"""Counts a captured op's launches as CANN makes them: with the copies that it adds round strided tensors.

The rules are those of contiguous.cpp and aclnn_copy.cpp in CANN's ops-math, for the A2 and A3.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from ascend_compile.graph_capture.observer import CaptureObserver, tensors_in
from ascend_compile.ops.effects import CallArgs, CallKwargs, arguments_by_name

_COPIES = (
    "copy_",
    "to",
    "_to_copy",
    "type_as",
    "contiguous",
    "clone",
    "reshape",
    "flatten",
    "_npu_dtype_cast",
)
# These read no values of the tensors that they are given.
_FILLS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
# torch_npu runs these in place, on a copy.
_COPY_THEN_UPDATE = ("masked_fill", "index_put")
# Kernels that take a transposed matrix as it is.
_MATMULS = (
    "linear",
    "mm",
    "bmm",
    "addmm",
    "matmul",
    "npu_quant_matmul",
    "npu_grouped_matmul",
    "npu_mm_",
    "npu_all_gather",
)
# The arguments whose strides a kernel follows. Every kernel follows those of a KV cache or a recurrent state.
_STRIDED = {
    "npu_mrope": ("positions", "query", "key"),
    "npu_scatter_pa_kv_cache": ("key", "value"),
    "npu_fused_infer_attention_score": ("key", "value", "key_rope"),
    "npu_fused_infer_attention_score_v2": ("key", "value", "key_rope"),
}
_CACHES = ("cache", "state", "states")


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
        if name in _FILLS or op.namespace == "c10d":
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
        copies = hidden_copies(name, named) + sum(_is_copied(name, named, tensor) for tensor in updated)
        if name == "where":  # torch_npu first fills a tensor with each number
            return 1 + copies + sum(not isinstance(arg, Tensor) for arg in args)
        return (2 if name in _COPY_THEN_UPDATE else 1) + copies


def hidden_copies(kernel: str, arguments: Mapping[str, Any]) -> int:
    """How many of a kernel's tensors CANN must first make contiguous."""
    return sum(_is_copied(kernel, arguments, tensor) for tensor in tensors_in(dict(arguments)))


def _is_copied(kernel: str, arguments: Mapping[str, Any], tensor: Tensor) -> bool:
    if tensor.is_cpu or tensor.is_contiguous():
        return False
    if kernel.startswith(_MATMULS) and tensor.ndim > 1 and tensor.mT.is_contiguous():
        return False
    names = [name for name, value in arguments.items() if any(x is tensor for x in tensors_in(value))]
    return not any(name.endswith(_CACHES) or name in _STRIDED.get(kernel, ()) for name in names)
