"""Launches C kernels. Each launch is a torch op, so that a capture sees it like any other."""

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile.devices.host.build import library
from ascend_compile.graph_capture.inputs import address

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# These mirror csrc/common.h.
_DTYPE_CODES = {dtype: code for code, dtype in enumerate((*FLOATS, torch.int32, torch.int64))}
_HEAD, _TENSOR = struct.Struct("4q2d"), struct.Struct("10q")
_LAUNCH_BYTES = _HEAD.size + 8 * _TENSOR.size

OPS = torch.library.Library("ascend_compile", "FRAGMENT")
"""Ops that a capture records whole."""
OPS.define("launch(str kernel, Tensor(a!)[] outputs, Tensor?[] inputs, int[] ints, float[] floats) -> ()")
launch = torch.ops.ascend_compile.launch.default


def recorded_whole(function: Callable[..., None], outputs: int = 1) -> Any:
    """Makes a function that writes its first arguments one op: a replay runs it again, whatever it reads."""
    written = list(function.__annotations__)[:outputs]
    name = OPS.define(function.__name__ + torch.library.infer_schema(function, mutates_args=written))
    OPS.impl(name, function, "CPU")
    return getattr(torch.ops.ascend_compile, name).default


class Native:
    """Launches the C kernel of a function's name. Where none could be built, it runs the function."""

    def __init__(self, function: Callable[..., None], outputs: int = 1) -> None:
        self._function, self._outputs, self.in_torch = function, outputs, recorded_whole(function, outputs)

    def __call__(self, *args: object) -> object:
        if not library():
            return self.in_torch(*args)
        kinds: dict[Hashable, list[object]] = {Tensor: [], int: [], float: []}
        for kind, value in zip(self._function.__annotations__.values(), args, strict=False):
            kinds.get(kind, kinds[Tensor]).append(value)
        tensors, *numbers = kinds.values()
        return launch(self._function.__name__, tensors[: self._outputs], tensors[self._outputs :], *numbers)


def encode(
    kernel: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor | None],
    ints: Sequence[int],
    floats: Sequence[float],
) -> bytes:
    """A `Launch` struct. It holds addresses, so the caller must keep the tensors alive."""
    function = ctypes.c_void_p.from_buffer(getattr(library(), kernel)).value
    parts = [_HEAD.pack(function, 0, *(*ints, 0, 0)[:2], *(*floats, 0, 0)[:2])]
    for i, tensor in enumerate((*outputs, *inputs)):
        if tensor is None:
            parts.append(bytes(_TENSOR.size))
            continue
        assert is_rowwise(tensor), f"{kernel} cannot take shape {tensor.shape} with strides {tensor.stride()}"
        data = tensor.data_ptr() if i < len(outputs) else address(tensor)
        code, size = _DTYPE_CODES.get(tensor.dtype, len(_DTYPE_CODES)), tensor.element_size()
        shape, (a, b, c) = (1, 1, 1, *tensor.shape)[-4:], (0, 0, 0, *tensor.stride())[-4:-1]
        parts.append(_TENSOR.pack(data, code, *shape, a * size, b * size, c * size, size))
    return b"".join(parts).ljust(_LAUNCH_BYTES, b"\0")


def is_rowwise(tensor: Tensor) -> bool:
    return 1 <= tensor.ndim <= 4 and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1 or not tensor.numel())


class Batch:
    """Launches that run back to back, in one call and one parallel region."""

    def __init__(self, launches: Sequence[bytes]) -> None:
        self._count = ctypes.c_int64(len(launches))
        self._launches = ctypes.create_string_buffer(b"".join(launches))
        self._run = getattr(library(), "run")  # noqa: B009  (None only where nothing is launched)

    def __call__(self) -> None:
        if self._run(self._launches, self._count, ctypes.c_int64(torch.get_num_threads())):
            raise IndexError("a position or a KV cache slot is out of range")


def constant(name: str) -> int:
    """A fact about this processor that the C kernels export, or 0 if they could not be built."""
    return ctypes.c_int64.in_dll(loaded, name).value if (loaded := library()) else 0


OPS.impl("launch", lambda *args: Batch([encode(*args)])(), "CPU")
