"""Spellings of linear layers, and of the quantisation that feeds them."""

from typing import Any

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.nodes import arguments, first_input, is_aten
from ascend_compile.passes.matching import skip_views
from ascend_compile.passes.rule import Context, Rewrite, as_our_op, lift, rewrite
from ascend_compile.vendor.matmuls import linear_of
from ascend_compile.vendor.table import lifted_to


@lift("linear", "aten::linear", *lifted_to(ops.linear))
def linear_op(node: Node, context: Context) -> Rewrite | None:
    """`F.linear(x, w, b)` or `unquantized_gemm(x, w, b)` -> `linear(x, w, b)`"""
    return _linear(node, *arguments(node).values()) if is_aten(node, "linear") else as_our_op(node)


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


@lift("quantise", *lifted_to(ops.quantise))
def quantise_op(node: Node, context: Context) -> Rewrite | None:
    """`npu_quantize(x, scales, zero)`, `npu_dynamic_quant(x)` and the like -> `quantise(x, scheme)`"""
    return as_our_op(node)


def _linear(node: Node, x: Any, weight: Any, bias: Any) -> Rewrite | None:
    return rewrite(ops.linear, [node], **args) if (args := linear_of(x, weight, bias)) else None
