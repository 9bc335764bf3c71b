"""Spellings of SwiGLU, GeGLU and a scaled sum."""

import math
from typing import Any

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.fx.fragment import between
from ascend_compile.fx.nodes import arguments, first_input, is_aten, val
from ascend_compile.fx.sizes import same_shape
from ascend_compile.ops.kernel import require
from ascend_compile.passes.matching import halves_of, is_number, is_tensor, operands, skip_views
from ascend_compile.passes.rule import Context, Rewrite, as_our_op, lift, rewrite
from ascend_compile.vendor.table import lifted_to


@lift("swiglu", *lifted_to(ops.swiglu))
def swiglu_op(node: Node, context: Context) -> Rewrite | None:
    """`npu_swiglu(x)` -> `swiglu(x)`"""
    return as_our_op(node)


@lift("swiglu", "aten::mul")
def swiglu_arithmetic(node: Node, context: Context) -> Rewrite | None:
    """`silu(gate) * up` -> `swiglu(gate, up)`, or `swiglu(x)` if they are the halves of `x`"""
    for activated, up in operands(node, "mul"):
        if is_tensor(up) and (gate := _silu_input(skip_views(activated))):
            return rewrite(ops.swiglu, [node], **_gate_and_up(gate, activated, up))
    return None


@lift("geglu", "aten::mul")
def geglu_arithmetic(node: Node, context: Context) -> Rewrite | None:
    """`gelu(gate) * up` -> `geglu(gate, up)`, or `geglu(x)` if they are the halves of `x`"""
    for activated, up in operands(node, "mul"):
        if not is_tensor(up):
            continue
        if is_aten(gelu := skip_views(activated), "gelu"):
            gate, approximate = first_input(gelu), arguments(gelu)["approximate"]
            return rewrite(ops.geglu, [node], **_gate_and_up(gate, activated, up), approximate=approximate)
        if tanh_gate := _tanh_gelu_input(activated):
            return rewrite(ops.geglu, [node], **_gate_and_up(tanh_gate, activated, up), approximate="tanh")
    return None


@lift("scale_add", *lifted_to(ops.scale_add))
def scale_add_op(node: Node, context: Context) -> Rewrite | None:
    """`muls_add(x, y, scale)` -> `scale_add(x, y, scale)`"""
    return as_our_op(node)


def _gate_and_up(gate: Node, activated: Node, up: Node) -> dict[str, Node]:
    require(up not in between([gate], [activated]), "the other factor is itself a step of the activation")
    if joined := halves_of(gate, up):
        return {"x": joined}
    require(same_shape(val(gate).shape, val(up).shape), "the gate and the other factor differ in shape")
    return {"x": gate, "up": up}


def _silu_input(node: Any) -> Node | None:
    if is_aten(node, "silu"):
        return first_input(node)
    for x, sigmoid in operands(node, "mul"):
        if is_aten(sigmoid, "sigmoid") and first_input(sigmoid) is x:
            return x
    return None


def _tanh_gelu_input(node: object) -> Node | None:
    """`0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`, as T5 writes it."""

    def without(node: object, name: str, constant: float) -> Any:
        pairs = operands(node, name)
        return next((a for a, b in pairs if is_number(b) and math.isclose(b, constant, rel_tol=1e-6)), None)

    for half, shifted in operands(node, "mul"):
        x, tanh = without(half, "mul", 0.5), without(shifted, "add", 1)
        if x and is_aten(tanh, "tanh"):
            for same, term in operands(without(first_input(tanh), "mul", math.sqrt(2 / math.pi)), "add"):
                cube = without(term, "mul", 0.044715)
                if same is x and is_aten(cube, "pow") and cube.args == (x, 3):
                    return x
    return None
