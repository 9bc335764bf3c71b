"""Spellings of linear layers, and of the quantisation that feeds them."""

from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import arguments, first_input, is_aten, op_name, results, val
from ascend_compile.ops.kernel import require
from ascend_compile.ops.quantisation import MX_BLOCK
from ascend_compile.passes.matching import is_last, skip_views
from ascend_compile.passes.rule import Context, Rewrite, lift, rewrite

_INT8_CODES = (1, 12)
"""torch.int8 and torch.qint8, in an argument that torch_npu declares as an int."""


@lift("linear", "aten::linear", "vllm::unquantized_gemm")
def linear_op(node: Node, context: Context) -> Rewrite | None:
    """`F.linear(x, w, b)` or `unquantized_gemm(x, w, b)` -> `linear(x, w, b)`"""
    x, weight, bias = list(arguments(node).values())[:3]
    return _linear(node, x, weight, bias)


@lift("linear", "aten::mm", "aten::matmul", "aten::addmm")
def linear_arithmetic(node: Node, context: Context) -> Rewrite | None:
    """`x @ w.T + b` -> `linear(x, w, b)`"""
    named = arguments(node)
    if named.get("alpha", 1) != 1 or named.get("beta", 1) != 1 or "out" in named or "out_dtype" in named:
        return None
    bias, x, matrix = node.args[:3] if is_aten(node, "addmm") else (None, *node.args[:2])
    transposed = skip_views(matrix)
    if is_aten(transposed, "t", "numpy_T", "mT") or (
        is_aten(transposed, "transpose") and (transposed.args[1] - transposed.args[2]) % 2
    ):
        return _linear(node, x, first_input(transposed), bias)
    return None


@lift("quantise", "npu::npu_quantize")
def quantise_by_given_scales(node: Node, context: Context) -> Rewrite | None:
    """`npu_quantize(x, scales, zero)` -> `quantise(x, "static")`"""
    named, x = arguments(node), first_input(node)
    if named["dtype"] not in _INT8_CODES or not is_last(named["axis"], x):
        return None  # such as a KV cache's quantiser, which no kernel of ours takes in
    factor = {"scale" if named["div_mode"] else "reciprocal": named["scales"]}
    return rewrite(ops.quantise, [node, None], x=x, scheme="static", zero=named["zero_points"], **factor)


@lift("quantise", "vllm::quantize", "npu::npu_dynamic_quant", "npu::npu_dynamic_mx_quant")
def quantise_op(node: Node, context: Context) -> Rewrite | None:
    """`quantize(x, ...)`, `npu_dynamic_quant(x)` or `npu_dynamic_mx_quant(x)` -> `quantise(x, scheme)`"""
    named, x = arguments(node), first_input(node)
    if op_name(node) == "vllm::quantize":
        _, scale, reciprocal, zero = named.values()
        return rewrite(
            ops.quantise, [node, None], x=x, scheme="static", scale=scale, reciprocal=reciprocal, zero=zero
        )
    values = val(node)[0]
    if op_name(node) == "npu::npu_dynamic_quant":
        require(values.dtype == torch.int8, f"the fused kernels quantise to int8, not {values.dtype}")
        require(not named["group_index"], "quantisation is grouped")
        require(named.get("quant_mode", "pertoken") == "pertoken", "quantisation is not per token")
        require(not named.get("dst_type_max"), "quantisation has its own largest value")
        smooth = named["smooth_scales"]
        return rewrite(
            ops.quantise, results(node), x=x, scheme="smoothed" if smooth else "dynamic", reciprocal=smooth
        )
    require(
        values.dtype == torch.float8_e4m3fn, f"the fused MX kernels give float8_e4m3fn, not {values.dtype}"
    )
    defaults = is_last(named["axis"], x) and named["block_size"] == MX_BLOCK and named["round_mode"] == "rint"
    clipped = named.get("dst_type_max") or named.get("max_low_bound")
    require(defaults and not clipped, "MX quantisation has its own axis, block size, rounding or bounds")
    return rewrite(ops.quantise, results(node), x=x, scheme="mx", scale_alg=named["scale_alg"] or 0)


def _linear(node: Node, x: Any, weight: Any, bias: Any) -> Rewrite | None:
    if val(weight).ndim != 2 or (bias and list(val(bias).shape) != list(val(weight).shape[:1])):
        return None
    return rewrite(ops.linear, [node], x=x, weight=weight, bias=bias)
