"""The tensors, scalars and arrays that a kernel is launched with. Like CANN's, none keeps memory alive."""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile.standin.cann.abi import array, handles, int32, new, objects, on_the_cpu, put, require
from ascend_compile.timing.work import LaunchedTensor

FRACTAL_NZ = 29
_SCALARS: dict[torch.dtype, Any] = {
    torch.int64: ctypes.c_int64,
    torch.float64: ctypes.c_double,
    torch.bool: ctypes.c_bool,
}
_malloc = ctypes.CDLL(None).malloc
_malloc.restype = ctypes.c_void_p
_LARGEST_ACTIVATION = 64 << 20


def tensor_at(address: int, count: int, dtype: torch.dtype) -> Tensor:
    """A CPU tensor over the device's memory, which is this process's own."""
    size = count * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=dtype).set_(storage)


@dataclass(eq=False)
class Descriptor:
    """An aclTensor."""

    sizes: list[int]
    strides: list[int]
    dtype: torch.dtype
    address: int
    """Of its first element."""
    nz_sizes: list[int] | None = None
    """A matrix in the NZ format is stored in tiles of 16 rows and 32 bytes, with these sizes."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Descriptor":
        return cls(list(tensor.shape), list(tensor.stride()), tensor.dtype, tensor.data_ptr())

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    def operand(self, is_table: bool = False) -> tuple[int, LaunchedTensor]:
        """As the clock sees it, with its address."""
        is_table |= len(self.sizes) > 2 and self.nbytes > _LARGEST_ACTIVATION  # a KV cache, to any kernel
        return self.address, LaunchedTensor(tuple(self.sizes), self.dtype.itemsize, is_table)

    def is_contiguous(self, transposed: bool = False) -> bool:
        dims = list(zip(self.sizes, self.strides, strict=True))
        dims = [*dims[:-2], *dims[-2:][::-1]] if transposed else dims
        expected = 1
        for size, stride in reversed(dims):
            if size != 1 and stride != expected:
                return 0 in self.sizes
            expected *= size
        return True

    @functools.cached_property
    def view(self) -> Tensor:
        if 0 in self.sizes:
            return torch.empty(self.sizes, dtype=self.dtype)
        reach = 1 + sum((size - 1) * step for size, step in zip(self.sizes, self.strides, strict=True))
        return tensor_at(self.address, reach, self.dtype).as_strided(self.sizes, self.strides)

    def tiles(self) -> Tensor:
        """NZ storage, as [..., row tiles, 16, column tiles, 32 bytes]."""
        assert self.nz_sizes
        sizes = [
            *self.nz_sizes[:-1],
            32 // self.dtype.itemsize,
        ]  # a view of another dtype keeps the old sizes
        return tensor_at(self.address, math.prod(sizes), self.dtype).view(sizes).movedim(-4, -2)

    def untiled(self) -> Tensor:
        """A copy of an NZ matrix, or of a transposed view of one."""
        matrix = self.tiles().flatten(-2).flatten(-3, -2)
        matrix = matrix if self.strides[-1] == 1 else matrix.mT
        return matrix[..., : self.sizes[-2], : self.sizes[-1]].reshape(self.sizes)


def descriptors_in(value: Any) -> list[Descriptor]:
    members = value if isinstance(value, list) else [value]
    return [member for member in members if isinstance(member, Descriptor)]


@handles()
def aclCreateTensor(
    sizes: int, rank: int, dtype: torch.dtype, strides: int, offset: int, form: int32,
    stored: int, stored_rank: int, address: int,
) -> int:  # fmt: skip
    nz_sizes = array(stored, stored_rank) if form == FRACTAL_NZ else None
    first = address + offset * dtype.itemsize
    return new(Descriptor(array(sizes, rank), array(strides, rank), dtype, first, nz_sizes))


@handles()
def aclCreateScalar(address: int, dtype: torch.dtype) -> int:
    if dtype in _SCALARS:
        return new(_SCALARS[dtype].from_address(address).value)
    with on_the_cpu():
        return new(tensor_at(address, 1, dtype).item())


@handles()
def aclCreateIntArray(address: int, count: int) -> int:
    return new(array(address, count))


@handles()
def aclCreateBoolArray(address: int, count: int) -> int:
    return new(array(address, count, ctypes.c_bool))


@handles()
def aclCreateFloatArray(address: int, count: int) -> int:
    return new(array(address, count, ctypes.c_float))


@handles("aclCreateScalarList")
def aclCreateTensorList(address: int, count: int) -> int:
    return new([objects.pop(handle, None) for handle in array(address, count)])  # a list owns its members


@handles(
    "aclDestroyScalar", "aclDestroyIntArray", "aclDestroyBoolArray", "aclDestroyFloatArray",
    "aclDestroyTensorList", "aclDestroyScalarList", "aclrtDestroyEvent", "aclmdlRIDestroy",
)  # fmt: skip
def aclDestroyTensor(handle: int) -> None:
    objects.pop(handle, None)


@handles()
def aclGetViewShape(tensor: Descriptor, out: int, count: int) -> None:
    _hand_over(tensor.sizes, out, count)


@handles()
def aclnnNpuFormatCastCalculateSizeAndFormat(
    tensor: Descriptor, form: int32, dtype: int32, out: int, count: int, actual: int
) -> None:
    sizes = tensor.sizes
    if form == FRACTAL_NZ:
        require(len(sizes) >= 2, "only a matrix can have the NZ format")
        width = 32 // tensor.dtype.itemsize
        sizes = [*sizes[:-2], -(-sizes[-1] // width), -(-sizes[-2] // 16), 16, width]
    _hand_over(sizes, out, count)
    put(actual, form, ctypes.c_int32)


def _hand_over(values: list[int], out: int, count: int) -> None:
    """Gives the values in memory that the caller frees."""
    address = _malloc(8 * len(values) + 8)
    (ctypes.c_int64 * len(values)).from_address(address)[:] = list(values)
    put(out, address)
    put(count, len(values))
