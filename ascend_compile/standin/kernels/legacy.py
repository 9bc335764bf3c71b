"""CANN's older way to launch, aclop. torch_npu 2.10 changes a weight's format through its op Identity."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import array, handles, int32, new, objects, require
from ascend_compile.standin.cann.descriptors import FRACTAL_NZ, Descriptor
from ascend_compile.standin.cann.streams import Stream, kernel_task, start
from ascend_compile.standin.kernels.matmuls import change_format


@dataclass
class _TensorDesc:
    """A tensor's sizes as the model sees them, and the format and sizes that it is stored in."""

    dtype: torch.dtype
    sizes: list[int]
    form: int
    stored: list[int]

    def at(self, address: int) -> Descriptor:
        strides = list(torch.empty(self.sizes, device="meta").stride())
        return Descriptor(
            self.sizes, strides, self.dtype, address, self.stored if self.form == FRACTAL_NZ else None
        )


@handles()
def aclCreateTensorDesc(dtype: torch.dtype, rank: int32, sizes: int, form: int32) -> int:
    return new(_TensorDesc(dtype, array(sizes, max(rank, 0)), form, []))


@handles()
def aclSetTensorFormat(tensor: _TensorDesc, form: int32) -> None:
    tensor.form = form


@handles()
def aclSetTensorShape(tensor: _TensorDesc, rank: int32, sizes: int) -> None:
    tensor.stored = array(sizes, max(rank, 0))


@handles()
def aclCreateDataBuffer(address: int) -> int:
    return new(address)


@handles("aclDestroyDataBuffer")
def aclDestroyTensorDesc(handle: int) -> None:
    objects.pop(handle, None)


@handles("aclopCompileAndExecuteV2")
def aclopCompileAndExecute(
    op: str, inputs: int32, in_tensors: int, in_buffers: int, outputs: int32, out_tensors: int,
    out_buffers: int, attributes: int, engine: int32, flag: int32, path: int, stream: Stream | None,
) -> None:  # fmt: skip
    def first(tensors: int, buffers: int) -> Descriptor:
        tensor, address = (objects[array(each, 1, ctypes.c_int64)[0]] for each in (tensors, buffers))
        return tensor.at(address)

    compute = None
    if settings.computes():
        require(op == "Identity", f"{op} has no reference")
        compute = functools.partial(
            change_format, first(in_tensors, in_buffers), first(out_tensors, out_buffers)
        )
    start(stream, [kernel_task("aclopCompileAndExecute", compute)])
