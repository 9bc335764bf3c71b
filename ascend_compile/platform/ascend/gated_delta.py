"""Shows fusion at capture two Triton kernels of a gated delta network as ops, since a launch is a fence.

Each op runs the model's own function. The generator knows what both compute, and so can take them into one
kernel with the copies before them, which the self-check then holds against these functions.
"""

import dataclasses
import inspect
import sys

import torch
from torch import Tensor

from ascend_compile.platform.ascend.kernel_libraries import imports_of
from ascend_compile.platform.patching import Patch, patch
from ascend_compile.platform.vllm_types import Method
from ascend_compile.vendor import activations, norms

_HOMES = {
    "l2norm_fwd": ("vllm", "third_party.flash_linear_attention.ops.l2norm"),
    "fused_gdn_gating_patch": ("vllm_ascend", "ops.triton.fused_gdn_gating"),
}
"""Each function's package and module. A release that has it elsewhere keeps its fence."""


def _theirs(name: str) -> Method:
    return getattr(sys.modules.get(".".join(_HOMES[name])), name, None)  # type: ignore[return-value]


@torch.library.custom_op(norms.L2_NORM.names[0], mutates_args=())
def _l2_norm(x: Tensor, eps: float) -> Tensor:
    return _theirs("l2norm_fwd")(x.contiguous(), eps=eps)


@torch.library.custom_op(activations.DELTA_GATES.names[0], mutates_args=())
def _gates(
    log_rate: Tensor, a: Tensor, b: Tensor, bias: Tensor, beta: float, threshold: float
) -> tuple[Tensor, Tensor]:
    tensors = (x.contiguous() for x in (log_rate, a, b, bias))
    return _theirs("fused_gdn_gating_patch")(*tensors, beta=beta, threshold=threshold)


_l2_norm.register_fake(lambda x, eps: x.new_empty(x.shape))
_gates.register_fake(
    lambda log_rate, a, b, *_: (a.new_empty(1, *a.shape, dtype=torch.float32), b.new_empty(1, *a.shape))
)
_OPS = {
    "l2norm_fwd": (_l2_norm, ["x", "eps"]),
    "fused_gdn_gating_patch": (_gates, ["A_log", "a", "b", "dt_bias", "beta", "threshold"]),
}
"""Each function's op, and the function's names for that op's arguments."""


@patch(
    "vllm_ascend.attention.gdn:l2norm_fwd",
    "A Triton launch is a fence, and this one has neighbours to fuse with.",
)
def as_an_op(original: Method) -> Method:
    (op, names), signature = _OPS[original.__name__], inspect.signature(original)

    def call(*args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        known = [bound.arguments.pop(name, None) for name in names]
        is_plain = all(x.is_contiguous() if isinstance(x, Tensor) else type(x) is float for x in known)
        if is_plain and all(x is None or x is False for x in bound.arguments.values()):
            return op(*known)
        return original(*args, **kwargs)

    return call


def patches() -> list[Patch]:
    """One for each name under which vllm-ascend has imported one of the functions."""
    return [
        dataclasses.replace(as_an_op, target=target)
        for name in filter(_theirs, _OPS)
        for target in imports_of(name, _theirs(name))
        if target != f"{'.'.join(_HOMES[name])}:{name}"  # which the op itself calls
    ]
