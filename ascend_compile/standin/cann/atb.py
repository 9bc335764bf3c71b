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
from ascend_compile.standin.kernels.attention import attend, paged

_TENSOR = struct.Struct("i4x8qQPP8x")
"""An atb::Tensor's dtype, sizes, rank, and addresses on the device and on the host."""
_OUTPUTS = 24 + 65 * _TENSOR.size
"""Where a VariantPack's outputs start, after the room for its inputs."""
_PAGED_ATTENTION = struct.Struct("ifii")
"""Its parameters start with the heads, the scale, the heads of keys, and the kind of mask."""
_LINEAR = struct.Struct("???xi?")
_ACCUMULATING = (True, False, False, -1, True)
"""A is transposed and B is not; no bias; no dtype to convert to; the product is added to the result."""
_CACHE_DIMENSIONS = 4


@handles()
def null_npu_atb_execute(operation: str, parameters: int, tensors: int, stream: Stream | None) -> None:
    name, inputs, compute = f"atb:{operation}", _tensors(tensors), None
    with status_is_ignored():
        if settings.computes() and operation == "PagedAttention":
            _, scale, _, mask = _PAGED_ATTENTION.unpack(ctypes.string_at(parameters, _PAGED_ATTENTION.size))
            on_the_host = _tensors(tensors, on_the_host=True)
            is_plain = not mask and len(inputs) == 4 and len(on_the_host) == 1
            require(is_plain, f"the reference of {name} covers only _npu_paged_attention")
            lengths = array(on_the_host[0].address, on_the_host[0].sizes[0], ctypes.c_int32)
            compute = functools.partial(_attend, [*inputs, *_tensors(tensors + _OUTPUTS)], lengths, scale)
        elif settings.computes():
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


def _attend(tensors: list[Descriptor], lengths: list[int], scale: float) -> None:
    """Each sequence has one query."""
    q, keys, values, blocks, out = as_tensors(tensors)
    for i, length in enumerate(lengths[: len(q)]):
        if length:
            k, v = (paged(cache, blocks[i], length) for cache in (keys, values))
            out[i] = attend(q[i : i + 1], k, v, scale, torch.tensor(False))[0].view_as(out[i])


def _tensors(pack: int, on_the_host: bool = False) -> list[Descriptor]:
    """Each half of a VariantPack starts with its capacity, its count, and then its tensors."""
    _, count = array(pack, 2)
    found = []
    for dtype, *sizes, rank, device, host in _TENSOR.iter_unpack(
        ctypes.string_at(pack + 16, count * _TENSOR.size)
    ):
        if address := host if on_the_host else device:
            strides = [math.prod(sizes[i + 1 : rank]) for i in range(rank)]
            found.append(Descriptor(sizes[:rank], strides, DTYPES[dtype], address))
    return found
