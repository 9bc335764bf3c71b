"""Which ops of a rehearsed forward the rules may see. An op that no list here names is a fence."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.group import MEANINGS
from ascend_compile.devices.base import Device
from ascend_compile.frontends.capture.following.follower import Treatment

# Beyond those that a rule lifts or a kernel uses. Each writes only what its schema or `ops/effects.py` says,
# returns fresh tensors otherwise, and waits for no other stream or rank.
_VENDOR_OPS = {
    f"npu::npu_{name}"
    for name in (
        *("quant_matmul", "weight_quant_batchmatmul", "transpose_batchmatmul", "grouped_matmul"),
        *("grouped_matmul_swiglu_quant", "grouped_matmul_swiglu_quant_v2", "clipped_swiglu", "fast_gelu"),
        *("moe_gating_top_k", "moe_gating_top_k_softmax", "moe_init_routing_v2", "moe_token_unpermute"),
        *("moe_finalize_routing", "quantize", "dtype_cast", "rotary_mul", "interleave_rope"),
        *("scatter_pa_kv_cache", "kv_rmsnorm_rope_cache"),
    )
}
_COLLECTIVES = {"vllm::all_gather", "vllm::reduce_scatter"}
"""Rules fuse these with a matmul. `vllm::all_reduce` works in place without saying so, and is opened."""
# These make or move a tensor in ways that a layout does not describe.
_UNRECORDABLE = (
    "as_strided",
    "lift_fresh",
    "set_",
    "resize",
    "record_stream",
    "_reshape_alias",
    "_conj",
    "conj",
)
_UNSAFE_TAGS = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
_OPENED = ("vllm", "vllm_ir")
# Their ops are compiled kernels, with no Python that could look a tensor up by itself.
_SEALED = ("aten", "c10d", "_c10d_functional", "npu", "atb", "_C_ascend", "ascend_compile_host")


def treatment_on(device: Device) -> Callable[[Any], Treatment]:
    roots = {root for rule in catalogue().rules if rule.kind == "lift" for root in rule.roots}
    trusted = {*roots, *(kernel.name for kernel in device.kernels), *_VENDOR_OPS, *_COLLECTIVES}
    trusted |= MEANINGS.keys() if device.generator else set()

    @functools.cache
    def treatment(op: Any) -> Treatment:
        if not isinstance(op, OpOverload):
            return Treatment.FENCE
        is_trusted = (
            op.namespace in ("aten", "ascend_compile_host") or op is ROWS or op._schema.name in trusted
        )
        if is_trusted and _is_recordable(op):
            return Treatment.STEP
        if op.namespace in _OPENED:
            return Treatment.OPEN
        return Treatment.SEALED if op.namespace in _SEALED else Treatment.FENCE

    return treatment


def _is_recordable(op: OpOverload) -> bool:
    """Whether a call's results are tensors whose layouts follow from its arguments'."""
    schema = op._schema
    if op._opname.startswith(_UNRECORDABLE) or not _UNSAFE_TAGS.isdisjoint(op.tags):
        return False
    if op._overloadname == "maybe_inplace" or any(argument.is_out for argument in schema.arguments):
        return False
    return all("Tensor" in str(result.type) for result in schema.returns)
