"""Receives CANN's C calls, and decodes each one by the annotations of the Python function that handles it.

A parameter of any type that is not a C scalar is a handle, and gets the object that `new` made it for.
"""

import atexit
import contextlib
import ctypes
import gc
import inspect
import itertools
import struct
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import torch

from ascend_compile.standin import settings

int32 = Annotated[int, 32]
int8 = Annotated[int, 8]
float32 = Annotated[float, 32]

DTYPES = {
    0: torch.float32, 1: torch.float16, 2: torch.int8, 3: torch.int32, 4: torch.uint8, 6: torch.int16,
    7: torch.uint16, 8: torch.uint32, 9: torch.int64, 10: torch.uint64, 11: torch.float64, 12: torch.bool,
    16: torch.complex64, 17: torch.complex128, 27: torch.bfloat16, 35: torch.float8_e5m2,
    36: torch.float8_e4m3fn,
}  # fmt: skip
INTERNAL_ERROR = 500000

library = ctypes.CDLL("libnull_npu.so")
objects: dict[int, Any] = {}
_handlers: dict[str, tuple[Callable[..., None], list[Any]]] = {}
_handles = itertools.count(0x5A5A << 32, 64)


class DeviceError(Exception):
    """CANN would refuse the call. The caller gets `code`, and the message as CANN's latest."""

    def __init__(self, message: str, code: int = INTERNAL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def require(condition: object, message: str) -> None:
    if not condition:
        raise DeviceError(message)


def new(value: Any) -> int:
    objects[handle := next(_handles)] = value
    return handle


def put(address: int, value: float, kind: Any = ctypes.c_int64) -> None:
    if address:
        kind.from_address(address).value = value


def array(address: int, count: int, kind: Any = ctypes.c_int64) -> list[Any]:
    return (kind * count).from_address(address)[:] if count else []


def _signed(bits: int) -> Callable[[int], int]:
    return lambda word: (word + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


_FROM_WORD: dict[Any, Callable[[int], Any]] = {
    int: int,
    int32: _signed(32),
    int8: _signed(8),
    bool: lambda word: bool(word & 0xFF),
    str: lambda word: ctypes.string_at(word).decode() if word else None,
    # A type that torch lacks, such as an MX scale's, has one byte.
    torch.dtype: lambda word: DTYPES.get(word & 0xFFFFFFFF, torch.uint8),
}


def decode(kinds: Sequence[Any], words: Any, reals: Any) -> tuple[list[Any], int]:
    """The arguments, and how many words they took."""
    values, word, real = [], 0, 0
    for kind in kinds:
        if kind is float or kind is float32:
            value = reals[real]
            values.append(value if kind is float else struct.unpack("ff", struct.pack("d", value))[0])
            real += 1
            continue
        if kind in _FROM_WORD:
            values.append(_FROM_WORD[kind](words[word]))
        elif (handle := words[word]) and handle not in objects:
            raise DeviceError(f"argument {len(values)} is {handle:#x}, which is no live handle")
        else:
            values.append(objects.get(handle))
        word += 1
    return values, word


def handles(*aliases: str) -> Callable[[Any], Any]:
    """Makes the function handle the C call of its own name, and those of `aliases`."""

    def register(function: Any) -> Any:
        kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        for name in function.__name__, *aliases:
            _handlers[name] = function, kinds
            ctypes.c_char.in_dll(library, f"null_npu_handles_{name}").value = b"\1"
        return function

    return register


@contextlib.contextmanager
def on_the_cpu() -> Iterator[None]:
    """Hides the device's own torch calls from the caller's modes, such as `torch.device("npu")`."""
    c: Any = torch._C
    with c.DisableTorchFunction(), c._DisableTorchDispatch(), c._InferenceMode(True), c._DisableAutocast():
        yield


def connect(launch: Callable[[str, Any, Any], None]) -> None:
    """Starts to receive calls. `launch` gets those that have no handler."""
    frames: Any = torch._C._dynamo.eval_frame
    _handlers["null_npu_log"] = settings.log, [str]

    def receive(c_name: bytes, words: Any, reals: Any) -> int:
        # Dynamo would compile this code, and the collector would free tensors inside torch_npu's allocator.
        dynamo, collects = frames.set_eval_frame(None), gc.isenabled()
        gc.disable()
        try:
            if (name := c_name.decode()) in _handlers:
                handler, kinds = _handlers[name]
                return handler(*decode(kinds, words, reals)[0]) or 0
            launch(name, words, reals)
            return 0
        except BaseException as error:  # nothing can be raised through C
            cause = error if isinstance(error, DeviceError) else traceback.format_exc()
            message = f"{'simulated' if settings.computes() else 'null'} NPU: {c_name.decode()}: {cause}"
            (ctypes.c_char * 4096).in_dll(library, "null_npu_error").value = message.encode()[-4000:]
            if c_name.startswith(b"aclrtSynchronize"):  # torch_npu drops the message of most waits
                print(message, file=sys.stderr)
            return getattr(error, "code", INTERNAL_ERROR)
        finally:
            if collects:
                gc.enable()
            frames.set_eval_frame(dynamo)

    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(receive.__code__, frames._FrameExecStrategy(skip, skip))
    pointers = ctypes.POINTER(ctypes.c_int64), ctypes.POINTER(ctypes.c_double)
    callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, *pointers)(receive)
    new(callback)  # which keeps it alive
    hook = ctypes.c_void_p.in_dll(library, "null_npu_hook")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    atexit.register(setattr, hook, "value", None)  # torch_npu's destructors run after Python has gone
