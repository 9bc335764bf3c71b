"""The C kernels as torch ops, which graphs can hold and the cache can store."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.devices.host.native import constant, is_rowwise, launch
from ascend_compile.fx.sizes import static

_COMBINATIONS = ("silu", "none", "tanh", "scale_add")
"""As csrc/rowwise.c numbers them. GELU goes by its `approximate`."""
_MOST_ROWS_TO_BEAT_TORCH = 32

_OPS = torch.library.Library("ascend_compile_host", "DEF")
"""Ops that a capture looks into."""


def _kernel(fake: Callable[..., object]) -> Callable[[Callable[..., object]], Any]:
    def register(function: Callable[..., object]) -> object:
        name = _OPS.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
        _OPS.impl(name, function, "CPU")
        torch.library.register_fake(f"ascend_compile_host::{name}", fake, lib=_OPS)
        return getattr(torch.ops.ascend_compile_host, name).default

    return register


def _like(x: Tensor, *_: object) -> Tensor:
    """An empty tensor with x's shape, and its order of dimensions if that keeps rows contiguous."""
    y = torch.empty_like(x)
    return y if x.ndim <= 4 and static(y.stride(-1)) == 1 else x.new_empty(x.shape)


def _product(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _rowwise(x: Any) -> object:
    if x is None or is_rowwise(x):
        return x
    return x.contiguous().view(-1, x.shape[-1])


@_kernel(lambda x, weight, eps, offset, dtype: _like(x).to(dtype))
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    y = _like(x) if dtype == x.dtype else torch.empty_like(_like(x), dtype=dtype)
    launch("rms_norm", [_rowwise(y)], [None, _rowwise(x), None, _rowwise(weight)], [], [eps, offset])
    return y


@_kernel(lambda x, *_: (_like(x), _like(x)))
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    y, total = _like(x), _like(x)
    launch(
        "rms_norm", [_rowwise(y), _rowwise(total)], [*map(_rowwise, (x, residual, weight))], [], [eps, offset]
    )
    return y, total


@_kernel(_like)
def combine(a: Tensor, b: Tensor, how: str, scale: float = 1.0) -> Tensor:
    """`a * scale + b`, or the activation `how` of a, times b."""
    y = _like(a)
    launch("combine", [_rowwise(y)], [_rowwise(a), _rowwise(b)], [_COMBINATIONS.index(how)], [scale])
    return y


@_kernel(_like)
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    y, angles = _like(x), [t.expand(*x.shape[:-1], -1) for t in (cos, sin)]
    launch("rope", [_rowwise(y)], [*map(_rowwise, (x, *angles))], [interleaved], [])
    return y


@_kernel(lambda x, *_: x.new_empty(x.shape))
def rope_lookup(x: Tensor, positions: Tensor, table: Tensor, head_size: int, interleaved: bool) -> Tensor:
    y = x.new_empty(x.shape)
    heads = x.shape[0], x.shape[1:].numel() // head_size, head_size
    inputs = [
        x.reshape(heads) if x.stride(-1) == 1 else x.contiguous().view(heads),
        positions.contiguous(),
        _rowwise(table),
    ]
    launch("rope_lookup", [y.view(heads)], inputs, [interleaved], [])
    return y


def _in_pairs(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.shape[-1] % 2 == 0 and bool(constant("multiplies_pairs"))


def _torch_is_faster(x: Tensor, is_packed: bool) -> bool:
    """Whether to use torch's matmul, which wins for many rows if the processor supports the dtype."""
    if x.shape[:-1].numel() <= _MOST_ROWS_TO_BEAT_TORCH:
        return False
    if is_packed and _in_pairs(x):  # we then have the same instructions, and they must still pack
        return bool(torch.cpu._is_amx_tile_supported())
    if x.dtype == torch.bfloat16:
        # oneDNN accepts bf16 on any AVX-512 processor, and emulates the instructions that are missing.
        is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
        return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not is_emulated
    return x.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _multiply(
    kernel: str, x: Tensor, weight: Tensor, stored: Tensor, bias: Tensor | None, any_rows: bool
) -> Tensor:
    if not is_rowwise(stored) or (not any_rows and _torch_is_faster(x, stored is not weight)):
        return F.linear(x, weight, bias).contiguous()
    y = _product(x, weight)
    launch(kernel, [y.view(x.shape[:-1].numel(), len(weight))], [_rowwise(x), stored, _rowwise(bias)], [], [])
    return y


@_kernel(_product)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, any_rows: bool) -> Tensor:
    """With `any_rows`, the batch size does not choose between our kernel and torch's."""
    return _multiply("linear", x, weight, weight, bias, any_rows)


@_kernel(_product)
def packed_linear(x: Tensor, weight: Tensor, packed: Tensor, bias: Tensor | None, any_rows: bool) -> Tensor:
    return _multiply("packed_linear", x, weight, packed, bias, any_rows)


@_kernel(lambda w: w.new_empty(-(-w.shape[0] // (width := constant("panel_width"))), w.shape[1], width))
def pack(weight: Tensor) -> Tensor:
    """The layout that csrc/matmul.c's `panel_tile` reads."""
    width, inner = constant("panel_width"), weight.shape[1]
    if spare := -len(weight) % width:
        weight = F.pad(weight, (0, 0, 0, spare))
    if weight.dtype == torch.float32:
        panels = weight.reshape(-1, width, inner).transpose(1, 2)
    elif _in_pairs(weight):
        panels = weight.reshape(-1, width, inner // 2, 2).transpose(1, 2)
    else:
        panels = weight.reshape(-1, 2, width // 2, inner).permute(0, 3, 2, 1)
    return panels.clone(memory_format=torch.contiguous_format).view(-1, inner, width)
