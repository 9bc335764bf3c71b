"""Kernels that a library launches from its own binary, with `<<<...>>>`, and not through aclnn.

The launcher that CANN generates loads the binary, asks for a kernel by its number, and passes its arguments
as one C struct, with the address of an overflow flag at the end.
"""

import ctypes
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import handles, int32, new, put, require
from ascend_compile.standin.cann.streams import Stream, kernel_task, start, status_is_ignored
from ascend_compile.standin.kernels import lora

_SYMBOL_TABLE, _GLOBAL_FUNCTION = 2, 0x12
_NUMBERED = re.compile(r"(\w+)_(\d+)(?:_mix_ai[cv])?")


@dataclass(frozen=True)
class Binary:
    """A library's own compiled kernels."""

    names: dict[int, str]
    """Each kernel's, by its number."""


@handles()
def aclrtBinaryLoadFromData(address: int, size: int, options: int, out: int) -> None:
    numbered = filter(None, map(_NUMBERED.fullmatch, _functions_in(ctypes.string_at(address, size))))
    put(out, new(Binary({int(match[2]): match[1] for match in numbered})))


@handles()
def aclrtBinaryGetFunctionByEntry(binary: Binary, entry: int, out: int) -> None:
    put(out, new(_Function(binary.names.get(entry, f"kernel_{entry}"))))


@handles()
def aclrtBinaryGetFunction(binary: Binary, name: str, out: int) -> None:
    put(out, new(_Function(name)))


@dataclass(frozen=True)
class _Function:
    """One kernel of such a binary."""

    name: str


@handles()
def aclrtLaunchKernelWithHostArgs(
    function: _Function, blocks: int32, stream: Stream | None, config: int, arguments: int, size: int
) -> None:
    name = f"direct:{function.name}"
    with status_is_ignored():
        if function.name not in lora.KERNELS:
            require(not settings.computes(), f"{name} has no reference")
            start(stream, [kernel_task(name, None)])
            return
        layout, decode = lora.KERNELS[function.name]
        require(struct.calcsize(layout + "P") == size, f"{name} has other parameters than its declaration")
        call = decode(*struct.unpack_from(layout, ctypes.string_at(arguments, size)))
        compute = call.compute if settings.computes() else None
        start(stream, [kernel_task(name, compute, operands=call.operands())])


def _functions_in(elf: bytes) -> Iterator[str]:
    (table,), (entry_size, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + i * entry_size) for i in range(count)]
    for kind, offset, size, link in sections:
        if kind == _SYMBOL_TABLE:
            names = sections[link][1]
            for name, info in struct.iter_unpack("<IB19x", elf[offset : offset + size]):
                if info == _GLOBAL_FUNCTION:
                    yield elf[names + name : elf.index(0, names + name)].decode()
