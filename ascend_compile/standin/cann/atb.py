"""ATB's operations, such as torch_npu's `_npu_paged_attention`. The structs are from op-plugin's headers."""

import ctypes
import functools
import math
import struct

import torch

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import DTYPES, array, handles, require
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.cann.kernel import as_tensors, require_dtype
from ascend_compile.standin.cann.streams import Stream, kernel_task, start, status_is_ignored

_TENSOR = struct.Struct("i4x8qQP16x")
"""An atb::Tensor's dtype, sizes, rank and address on the device."""
_LINEAR = struct.Struct("???xi?")
_ACCUMULATING = (True, False, False, -1, True)
"""A is transposed and B is not; no bias; no dtype to convert to; the product is added to the result."""
_CACHE_DIMENSIONS = 4


@handles()
def null_npu_atb_execute(operation: str, parameters: int, tensors: int, stream: Stream | None) -> None:
    name, inputs, compute = f"atb:{operation}", _inputs(tensors), None
    with status_is_ignored():
        if settings.computes():
            require(operation == "Linear", f"{name} has no reference")
            form = _LINEAR.unpack(ctypes.string_at(parameters, _LINEAR.size))
            require(form == _ACCUMULATING, f"the reference of {name} covers only _npu_matmul_add_fp32")
            compute = functools.partial(_accumulate, *inputs)
        operands = [tensor.operand(len(tensor.sizes) >= _CACHE_DIMENSIONS) for tensor in inputs]
        start(stream, [kernel_task(name, compute, operands=operands)])


def _accumulate(a: Descriptor, b: Descriptor, total: Descriptor) -> None:
    x, weight, out = as_tensors([a, b, total])
    require_dtype("x", x, torch.float16, torch.bfloat16)
    require_dtype("the sum", out, torch.float32)
    out += x.float().mT @ weight.float()


def _inputs(pack: int) -> list[Descriptor]:
    """Those on the device. A VariantPack starts with its inputs' capacity, their count, and themselves."""
    _, count = array(pack, 2)
    found = []
    for dtype, *sizes, rank, address in _TENSOR.iter_unpack(
        ctypes.string_at(pack + 16, count * _TENSOR.size)
    ):
        if address:
            strides = [math.prod(sizes[i + 1 : rank]) for i in range(rank)]
            found.append(Descriptor(sizes[:rank], strides, DTYPES[dtype], address))
    return found
