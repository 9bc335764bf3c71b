"""Device memory, which is this process's own. Pages are backed only once they are written."""

import bisect
import ctypes
import functools
import mmap
import os
import tempfile
from pathlib import Path

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import DeviceError, array, handles, int32, put
from ascend_compile.standin.cann.clock import bytes_at
from ascend_compile.standin.cann.streams import (
    Stream,
    device,
    finish,
    finish_all,
    kernel_task,
    start,
    status_is_ignored,
    submit,
)

_OUT_OF_MEMORY, _MAP_FIXED, _MAP_NORESERVE, _POISON_BYTES = 207001, 0x10, 0x4000, 16 << 20
_TO_DEVICE, _TO_HOST = 1, 2
_mmap = ctypes.CDLL(None).mmap
_mmap.restype = ctypes.c_int64
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class Ranges:
    """Address ranges that do not overlap."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self._starts: list[int] = []

    def add(self, start: int, size: int) -> None:
        if start not in self.sizes:
            bisect.insort(self._starts, start)
        self.sizes[start] = size

    def remove(self, start: int) -> int:
        if start in self.sizes:
            self._starts.remove(start)
        return self.sizes.pop(start, 0)

    def __contains__(self, address: int) -> bool:
        i = bisect.bisect(self._starts, address)
        return i > 0 and address - self._starts[i - 1] < self.sizes[self._starts[i - 1]]


_mapped, _pinned = Ranges(), Ranges()


def require_reachable(address: int) -> None:
    if address not in _mapped and address not in _pinned:
        raise DeviceError(f"{address:#x} is neither device memory nor pinned: was it freed?")


def zero(address: int, size: int) -> None:
    """Whole pages go back to the system, so a KV cache that fills the device costs no real memory."""
    first, last = (
        -(-address // mmap.PAGESIZE) * mmap.PAGESIZE,
        (address + size) // mmap.PAGESIZE * mmap.PAGESIZE,
    )
    if size < 1 << 20 or address not in _mapped:
        ctypes.memset(address, 0, size)
        return
    ctypes.memset(address, 0, first - address)
    _map(first, last - first)
    ctypes.memset(last, 0, address + size - last)


def _map(address: int, size: int, file: int = -1) -> int:
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | (_MAP_FIXED if address else 0)
    flags |= mmap.MAP_ANONYMOUS if file < 0 else 0
    if (start := _mmap(address, size or 1, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, 0)) == -1:
        raise DeviceError("out of memory", _OUT_OF_MEMORY)
    return int(start)


@functools.cache
def _poison() -> int:
    file, path = tempfile.mkstemp()
    Path(path).unlink()
    os.write(file, b"\xff" * _POISON_BYTES)
    return file


def _wipe(address: int, size: int) -> None:
    if not settings.poisons_memory():
        _map(address, size)
        return
    for offset in range(0, size, _POISON_BYTES):
        _map(address + offset, min(size - offset, _POISON_BYTES), _poison())


@handles()
def aclrtGetMemInfo(kind: int32, free: int, total: int) -> None:
    put(free, max(settings.memory_bytes() - sum(_mapped.sizes.values()), 0))
    put(total, settings.memory_bytes())


@handles()
def aclrtReserveMemAddress(out: int, size: int) -> None:
    put(out, _map(0, size))


@handles()
def aclrtMapMem(address: int, size: int) -> None:
    _mapped.add(address, size)
    _wipe(address, size)


@handles("aclrtMallocAlign32")
def aclrtMalloc(out: int, size: int) -> None:
    put(out, address := _map(0, size))
    aclrtMapMem(address, size)


@handles("aclrtUnmapMem")
def aclrtFree(address: int) -> None:
    """Its address is never used again, so a graph that still reads it fails."""
    if not device.capturing_threads:
        with status_is_ignored():  # CANN's launcher frees memory after each launch, and crashes if that fails
            finish_all()
    if size := _mapped.remove(address):
        _map(address, size)


@handles("aclrtMallocHostWithCfg")
def aclrtMallocHost(out: int, size: int) -> None:
    put(out, address := _map(0, size))
    _pinned.add(address, size)


@handles()
def aclrtHostRegisterV2(address: int, size: int) -> None:
    if address not in _pinned:
        _pinned.add(address, size)


@handles()
def aclrtHostRegister(address: int, size: int, flag: int32, out: int) -> None:
    aclrtHostRegisterV2(address, size)
    put(out, address)


@handles()
def aclrtMemcpy(to: int, most: int, source: int, count: int) -> None:
    ctypes.memmove(to, source, count)


@handles("aclrtMemcpyAsyncWithCondition")
def aclrtMemcpyAsync(to: int, most: int, source: int, count: int, kind: int32, stream: Stream | None) -> None:
    settings.log("aclrtMemcpyAsync")
    places = bytes_at((source, count), (to, count))
    submit(stream, kernel_task("aclrtMemcpyAsync", lambda: aclrtMemcpy(to, most, source, count), places))
    host = {_TO_DEVICE: source, _TO_HOST: to}.get(kind)
    if host and host not in _pinned:
        finish(stream)  # a copy of pageable memory is over when the call returns


@handles()
def aclrtMemcpyBatchAsync(
    places: int, most: int, sources: int, sizes: int, count: int, attributes: int, indices: int, kinds: int,
    failed: int, stream: Stream | None,
) -> None:  # fmt: skip
    copies = list(zip(*(array(address, count) for address in (places, sources, sizes)), strict=True))

    def copy() -> None:
        for to, source, size in copies:
            ctypes.memmove(to, source, size)

    moved = bytes_at((0, 2 * sum(size for *_, size in copies)))
    start(stream, [kernel_task("aclrtMemcpyBatchAsync", copy if settings.computes() else None, moved)])


@handles()
def aclrtCmoAsync(address: int, size: int, operation: int32, stream: Stream | None) -> None:
    """A prefetch is a task on its stream, and changes no value."""
    start(stream, [kernel_task("aclrtCmoAsync", None, bytes_at((address, size)))])


@handles()
def aclrtMemset(to: int, most: int, value: int32, count: int) -> None:
    ctypes.memset(to, value, count)


@handles()
def aclrtMemsetAsync(to: int, most: int, value: int32, count: int, stream: Stream | None) -> None:
    settings.log("aclrtMemsetAsync")
    place = bytes_at((to, count))
    submit(stream, kernel_task("aclrtMemsetAsync", lambda: aclrtMemset(to, most, value, count), place))
