"""Which ops of a rehearsed forward the rules may see. A vendor's op that has no record is a fence."""

import functools
from collections.abc import Callable

import torch
from torch._ops import OpOverload

from ascend_compile.codegen.call import ROWS
from ascend_compile.devices.base import Device
from ascend_compile.frontends.capture.following.follower import Treatment
from ascend_compile.vendor import table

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


def treatment_on(device: Device) -> Callable[[object], Treatment]:
    trusted = {name for name, known in table.OPS.items() if not known.is_fence}
    trusted |= {kernel.name for kernel in device.kernels}

    @functools.cache
    def treatment(op: object) -> Treatment:
        if not isinstance(op, OpOverload):
            return Treatment.FENCE
        is_trusted = (
            op.namespace in ("aten", "ascend_compile_host") or op is ROWS or op._schema.name in trusted
        )
        if is_trusted and _is_recordable(op):
            return Treatment.STEP
        if op.namespace in table.PYTHON_LIBRARIES:
            return Treatment.OPEN
        return Treatment.SEALED if op.namespace in table.SEALED_LIBRARIES else Treatment.FENCE

    return treatment


def _is_recordable(op: OpOverload) -> bool:
    """Whether a call's results are tensors whose layouts follow from its arguments'."""
    schema = op._schema
    if op._opname.startswith(_UNRECORDABLE) or not _UNSAFE_TAGS.isdisjoint(op.tags):
        return False
    if op._overloadname == "maybe_inplace" or any(argument.is_out for argument in schema.arguments):
        return False
    return all("Tensor" in str(result.type) for result in schema.returns)
