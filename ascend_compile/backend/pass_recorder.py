"""Writes down a graph after each pass that changes it."""

import keyword
import linecache
import operator
import re
from pathlib import PurePath
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.graph import dtype_abbrs
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_unflatten

from ascend_compile.backend.job import TracedGraph
from ascend_compile.codegen.call import ROWS
from ascend_compile.codegen.program import parse
from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import is_launch, placeholders, val
from ascend_compile.fx.trace import trace_function
from ascend_compile.ops import Op
from ascend_compile.passes.liveness import allocated_bytes
from ascend_compile.viewer.history import GraphSnapshot, History, Line


class _Code(str):
    """Text that prints without quotes."""

    __repr__ = str.__str__


class PassRecorder:
    """Takes a snapshot of one graph after each pass, for the dump."""

    def __init__(self, traced: TracedGraph) -> None:
        graph = traced.module.graph
        self._traced, self._info, self._graph = traced, traced.info, graph
        self._expanded: dict[str, int] = {}
        self._snapshots: list[GraphSnapshot] = []
        named = zip(placeholders(graph), traced.input_names, strict=True)
        self._names = {node: _identifier(name, graph) for node, name in named}
        if len(set(self._names.values())) < len(self._names):
            self._names = {}
        self.record("trace", "aten")

    def launches(self, node: Node) -> int:
        if not (body := self._info.body_of(node.target)):
            return int(is_launch(node))
        leaves, shape = tree_flatten(map_arg((node.args, node.kwargs), val))
        tensors = {i: leaf.detach() for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}

        def call(*given: torch.Tensor) -> Any:
            passed = dict(zip(tensors, given, strict=True))
            args, kwargs = tree_unflatten([passed.get(i, leaf) for i, leaf in enumerate(leaves)], shape)
            return body(*args, **kwargs)

        if (key := repr((node.target, leaves))) not in self._expanded:
            self._expanded[key] = sum(map(is_launch, trace_function(call, [*tensors.values()]).graph.nodes))
        return self._expanded[key]

    def record(self, name: str, stage: str) -> None:
        lines = [self._line(node) for node in self._graph.nodes]
        if not self._snapshots or lines != self._snapshots[-1].lines:
            self._snapshots.append(GraphSnapshot(name, stage, lines))

    def finish(self) -> History:
        sources = {
            f"{PurePath(path).name}:{line}": [path, linecache.getline(path, line).strip()]
            for path, line in self._traced.frames
        }
        most = self._info.tokens[1] if self._info.tokens else None
        allocated = sum(allocated_bytes(node, most) for node in self._graph.nodes)
        return History(self._snapshots, sources, allocated // most if most else 0)

    def _line(self, node: Node) -> Line:
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: _Code(self._name(source)))
        if node.target is ROWS:  # the dump has the kernel's source, under this name
            args = (*args[:2], _Code(parse(str(args[2])).name), *args[3:])
        arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return Line(
            self._name(node),
            _op(node),
            self._with_tokens(", ".join(arguments)),
            [self._name(source) for source in node.all_input_nodes],
            self._with_tokens(_type(val(node))),
            self.launches(node),
            facts(node).source,
            facts(node).layer,
            facts(node).fusion,
        )

    def _name(self, node: Node) -> str:
        return self._names.get(node, node.name)

    def _with_tokens(self, text: str) -> str:
        return re.sub(r"\b[su]\d+\b", "T", text) if self._info.tokens else text


def _identifier(name: str, graph: Graph) -> str:
    name = re.sub(r"\W", "_", name)
    taken = {node.name for node in graph.nodes if node.op != "placeholder"}
    is_free = name.isidentifier() and name not in taken
    return name if is_free and not keyword.iskeyword(name) else f"input_{name}"


def _op(node: Node) -> str:
    target = node.target
    if node.op != "call_function":
        return {"placeholder": "input", "get_attr": "constant"}.get(node.op, node.op)
    if isinstance(target, Op):
        return (facts(node).kernel or f"ops::{target}").replace("::", ".")
    if isinstance(target, OpOverload):
        return str(target.overloadpacket)
    return "getitem" if target is operator.getitem else getattr(target, "__name__", "call")


def _type(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_type, value))})"
    return "None" if value is None else type(value).__name__
