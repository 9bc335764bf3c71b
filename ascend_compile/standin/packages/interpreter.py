"""Runs a Triton kernel's own source in Triton's interpreter, taught what triton-ascend has and it lacks.

The interpreter keeps bf16 as 16-bit integers, so it truncates casts and does integer arithmetic. It also has
none of triton-ascend's slices, saturating casts and blocks of any size.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ascend_compile.standin.cann.memory import require_reachable

_builder = stock.interpreter_builder
_MOST_REMEMBERED = 32 << 20


@dataclass
class _Accesses:
    """What one launch loaded and stored. A stopwatch makes the same launch dozens of times in a row."""

    key: Any
    loads: list[tuple[Any, Any]] = field(default_factory=list)
    stores: list[tuple[Any, Any]] = field(default_factory=list)
    """Addresses, and the values at them."""
    bytes_moved: int = 0
    is_whole: bool = True

    def note(self, accesses: list[tuple[Any, Any]], addresses: Any, values: Any) -> None:
        self.bytes_moved += values.nbytes
        self.is_whole &= self.bytes_moved <= _MOST_REMEMBERED
        if self.is_whole:
            accesses.append((addresses, values))

    def repeat(self) -> bool:
        """A launch that would load the same values stores the same. If this one would, this does that."""
        for addresses, values in self.loads if self.is_whole else ():
            _require_reachable(addresses)
            now = stock._interpreter.load(addresses, np.ones(len(values), bool), values, values.dtype)
            if now.tobytes() != values.tobytes():
                return False
        for addresses, values in self.stores if self.is_whole else ():
            _require_reachable(addresses)
            stock._interpreter.store(addresses, values, np.ones(len(values), bool))
        return self.is_whole


_builder.accesses = _Accesses(None)


def freeze_launch(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], int]:
    """A call that runs the launch, by its addresses and scalars alone, and returns the bytes moved."""
    function = _as_python(kernel.fn)
    bound = kernel.signature.bind(
        *args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names}
    )
    bound.apply_defaults()
    sizes = [int(size) for size in (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]]
    frozen = {
        parameter.name: value if parameter.is_constexpr else _freeze(value)
        for parameter, value in zip(kernel.params, bound.arguments.values(), strict=True)
    }

    key = function, *sizes, *map(_as_key, frozen.values())

    def run() -> int:
        if _builder.accesses.key != key or not _builder.accesses.repeat():
            _builder.accesses = _Accesses(None)
            _builder.set_grid_dim(*sizes)
            with np.errstate(all="ignore"):
                for program in np.ndindex(*sizes):
                    _builder.set_grid_idx(*program)
                    function(**frozen)
            _builder.accesses.key = key
        return int(_builder.accesses.bytes_moved)

    return run


def extract_slice(ful: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
    return _block(ful.handle.data[_window(offsets, sizes, strides)].copy(), ful.dtype)


def insert_slice(ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
    assert ful.dtype == sub.dtype, f"a slice of {sub.dtype} in a block of {ful.dtype}"
    data = ful.handle.data.copy()
    data[_window(offsets, sizes, strides)] = sub.handle.data
    return _block(data, ful.dtype)


def get_element(src: Any, indice: Any) -> Any:
    element = src.handle.data[tuple(map(_number, indice))]
    return tl.tensor(TensorHandle(np.array([element]), src.dtype), src.dtype)


def sort(ptr: Any, dim: Any = -1, descending: Any = False) -> Any:
    data = ptr.handle.data
    order = _widen(ptr.handle).data.argsort(axis := _number(dim), kind="stable")
    return _block(
        np.take_along_axis(data, np.flip(order, axis) if _number(descending) else order, axis), ptr.dtype
    )


def nearbyint(x: Any) -> Any:
    return tl.tensor(
        TensorHandle(np.rint(x.to(tl.float32).handle.data), tl.float32), x.to(tl.float32).type
    ).to(x.dtype)


def isnan(x: Any) -> Any:
    return x != x


def _block(data: Any, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _number(value: Any) -> int:
    return int(
        value.handle.data.item() if isinstance(value, tl.tensor) else tl.core._unwrap_if_constexpr(value)
    )


def _window(offsets: Any, sizes: Any, strides: Any) -> tuple[slice, ...]:
    dims = zip(*(map(_number, values) for values in (offsets, sizes, strides)), strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in dims)


def _freeze(value: Any) -> Any:
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return stock._implicit_cvt(value)


def _as_key(value: Any) -> Any:
    if isinstance(value, tl.tensor):
        return str(value.dtype), value.handle.data.tobytes()
    return tuple(map(_as_key, value)) if isinstance(value, tuple | tl.tuple) else repr(value)


@functools.cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return stock.FunctionRewriter(function).rewrite_ast()


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: Any) -> Any:
    """Rounds to the nearest bf16, and ties to even."""
    data = np.ascontiguousarray(values, np.float32)
    bits = data.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return TensorHandle(np.where(np.isnan(data), np.uint16(0x7FC0), rounded), tl.bfloat16)


def _teach_bf16() -> None:
    builder = InterpreterBuilder
    cast, binary, unary, dot = builder.cast_impl, builder.binary_op, builder.unary_op, builder.create_dot
    reduce = stock.ReduceScanOpInterface.apply

    def like(operand: Any, result: Any) -> Any:
        if result.data.dtype == bool:  # the interpreter gives a comparison the type of its operands
            return TensorHandle(result.data, tl.int1)
        return _narrow(result.data) if operand.dtype.scalar == tl.bfloat16 else result

    def cast_impl(self: Any, x: Any, to: Any) -> Any:
        return _narrow(_widen(x).data) if to.scalar == tl.bfloat16 else cast(self, _widen(x), to)

    def apply(self: Any, x: Any) -> Any:
        if isinstance(x, tuple) or x.dtype != tl.bfloat16:
            return reduce(self, x)
        return reduce(self, x.to(tl.float32)).to(tl.bfloat16)

    builder.cast_impl = cast_impl
    builder.create_fp_to_fp = lambda self, x, to, rounding: cast_impl(self, x, to)
    builder.binary_op = lambda self, x, y, op: like(x, binary(self, _widen(x), _widen(y), op))
    builder.unary_op = lambda self, x, op: like(x, unary(self, _widen(x), op))
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    builder.get_bf16 = lambda self, value: _narrow([value])
    stock.ReduceScanOpInterface.apply = apply


def _watch_memory() -> None:
    """A stray access then fails with the kernel's name, and does not crash the process."""

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def watched_load(self: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        chosen = mask.data.astype(bool)
        _require_reachable(addresses := pointers.data[chosen])
        values = load(self, pointers, mask, *rest)
        self.accesses.note(self.accesses.loads, addresses, values.data[chosen])
        return values

    def watched_store(self: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        chosen = mask.data.astype(bool)
        _require_reachable(addresses := pointers.data[chosen])
        self.accesses.note(self.accesses.stores, addresses, values.data.reshape(chosen.shape)[chosen])
        return store(self, pointers, values, mask, *rest)

    def unrepeatable(atomic: Any) -> Any:
        def call(self: Any, *args: Any) -> Any:
            self.accesses.is_whole = False
            return atomic(self, *args)

        return call

    InterpreterBuilder.create_masked_load = watched_load
    InterpreterBuilder.create_masked_store = watched_store
    InterpreterBuilder.create_atomic_cas = unrepeatable(InterpreterBuilder.create_atomic_cas)
    InterpreterBuilder.create_atomic_rmw = unrepeatable(InterpreterBuilder.create_atomic_rmw)


def _require_reachable(addresses: Any) -> None:
    if addresses.size:
        require_reachable(int(addresses.min()))
        require_reachable(int(addresses.max()))


def _teach_any_block_size() -> None:
    def arange(self: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
        return _block(np.arange(start, end, dtype=np.int32), tl.int32)

    triton._utils.is_power_of_two = lambda size: True
    type(stock.interpreter_semantic).arange = arange


def _patch_language() -> None:
    """Once and for good. The interpreter would do it at each function call, and undo it after a launch."""
    object.__setattr__(_builder.options, "sanitize_overflow", False)
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: _as_python(self.fn)(*args, **kwargs)
    stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    for name in dir(tl.tensor):  # such as x.sum(), which holds the JITFunction itself
        if isinstance(function := getattr(tl.standard, name, None), triton.JITFunction):
            setattr(tl.tensor, name, functools.partialmethod(_call_as_method, function))
    tl.tensor.cast = _cast


def _cast(x: Any, dtype: Any, *args: Any, overflow_mode: str | None = None, **kwargs: Any) -> Any:
    """triton-ascend's, which can saturate."""
    assert overflow_mode in (None, "trunc", "saturate"), f"unknown overflow_mode {overflow_mode}"
    if overflow_mode == "saturate":
        x = tl.minimum(tl.maximum(x, dtype.get_int_min_value()), dtype.get_int_max_value())
    return x.to(dtype, *args, **kwargs)


def _call_as_method(x: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(x, *args, **kwargs)


_teach_bf16()
_watch_memory()
_teach_any_block_size()
_patch_language()
