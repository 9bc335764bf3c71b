"""Adds one fusion to ascend-compile: the gate that Qwen3-Next applies to attention's result."""

import torch

from ascend_compile.extend import Layout, example, fuse, kernel, op, op_name, operands, require, rewrite


@op({"x": Layout((16, 1024)), "gate": Layout((16, 1024))})
def sigmoid_gate(x, gate):
    return (x * gate.sigmoid(),)


@fuse("sigmoid_gate", "aten::mul", level=2)
def match(product, context):
    """`x * sigmoid(gate)` -> `sigmoid_gate(x, gate)`"""
    for x, factor in operands(product, "mul"):
        if op_name(factor) == "aten::sigmoid" and isinstance(x, torch.fx.Node):
            gate = factor.args[0]
            require(example(x).dtype == example(gate).dtype, "the gate has another dtype")
            return rewrite(sigmoid_gate, [product], x=x, gate=gate)
    return None


def run(x, gate):
    """A real extension calls its own kernel here. This stands in for one, with one buffer for two."""
    return (gate.expand_as(x).sigmoid().mul_(x),)


on_ascend = kernel(sigmoid_gate, device="ascend", chips=["A2", "A3"])(run)
on_the_host = kernel(sigmoid_gate, device="host")(run)
