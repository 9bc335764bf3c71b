"""Graphs as JSON.

Decoding trusts nothing: a target is a registered torch op or one of `_FUNCTIONS`, and no stored text
reaches the code that FX generates except as a string literal or a checked identifier.
"""

import math
import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from ascend_compile.ops import Layout

_FUNCTIONS = {
    **{
        name: getattr(operator, name)
        for name in ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pow")
    },
    **{name: getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int", "sym_sum")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
    "round": round,
}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_LARGEST_CONSTANT = 4096


class Unencodable(Exception):
    """The graph holds something that is not plain data."""


def encode(module: GraphModule) -> list[object]:
    index = {node: i for i, node in enumerate(module.graph.nodes)}

    def entry(node: Node) -> list[object]:
        if node.op == "placeholder":
            return ["input"]
        if node.op == "get_attr":
            return ["constant", _encode_constant(getattr(module, str(node.target)))]
        if node.op == "output":
            return ["output", encode_value(node.args[0], index)]
        kwargs = {name: encode_value(value, index) for name, value in node.kwargs.items()}
        return ["call", _target_name(node.target), encode_value(list(node.args), index), kwargs]

    return [entry(node) for node in index]


def decode(entries: list[Any]) -> GraphModule:
    graph, constants = Graph(), {}
    nodes: list[Node] = []
    for i, entry in enumerate(entries):
        match entry:
            case ["input"]:
                node = graph.placeholder(f"input_{i}")
            case ["constant", [dtype, shape, values]]:
                constants[f"constant_{i}"] = torch.tensor(values, dtype=decode_value(dtype)).view(shape)
                node = graph.get_attr(f"constant_{i}")
            case ["output", value]:
                node = graph.output(decode_value(value, nodes))
            case ["call", str(target), list(args), dict(kwargs)] if all(map(str.isidentifier, kwargs)):
                named = {name: decode_value(value, nodes) for name, value in kwargs.items()}
                node = graph.call_function(_target(target), tuple(decode_value(args, nodes)), named)
            case _:
                raise ValueError(f"node {i} is malformed")
        nodes.append(node)
    return GraphModule(constants, graph)


def encode_value(value: object, index: dict[Node, int] | None = None) -> object:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Node() if index:
            return {"node": index[value]}
        case list():
            return [encode_value(item, index) for item in value]
        case tuple():
            return {"tuple": encode_value(list(value), index)}
        case torch.device():
            return {"device": str(value)}
        case Layout():
            return {"layout": [list(value.shape), encode_value(value.dtype), list(value.strides())]}
        case _ if isinstance(value, _ENUMS):
            return {"torch": str(value).removeprefix("torch.")}
    raise Unencodable(f"the graph holds a {type(value).__name__}")


def decode_value(value: object, nodes: list[Node] | None = None) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [decode_value(item, nodes) for item in value]
        case {"node": int(i)} if nodes:
            return nodes[i]
        case {"tuple": list(items)}:
            return tuple(decode_value(items, nodes))
        case {"device": str(name)}:
            return torch.device(name)
        case {"layout": [shape, dtype, stride]}:
            return Layout(shape, decode_value(dtype), stride)
        case {"torch": str(name)} if isinstance(getattr(torch, name, None), _ENUMS):
            return getattr(torch, name)
    raise ValueError(f"{value!r} is not a value")


def _encode_constant(value: object) -> list[object]:
    if not isinstance(value, torch.Tensor) or not value.is_cpu or value.numel() > _LARGEST_CONSTANT:
        raise Unencodable("the graph holds a subgraph, or a constant that is large or on a device")
    return [encode_value(value.dtype), list(value.shape), encode_value(value.flatten().tolist())]


def _target_name(target: object) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    if _FUNCTIONS.get(name := getattr(target, "__name__", "")) is target:
        return name
    raise Unencodable(f"the graph calls {getattr(target, '__name__', target)}, which is not a torch op")


def _target(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    namespace, packet, overload = name.split(".")
    target = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(target, OpOverload):
        raise ValueError(f"{name} is not a torch op")
    return target
