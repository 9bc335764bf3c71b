"""Writes down a graph after each pass that changes it."""

import keyword
import linecache
import operator
import re
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.graph import dtype_abbrs
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_unflatten

from ascend_compile.backend.job import Job
from ascend_compile.fx.liveness import allocated_bytes
from ascend_compile.fx.nodes import input_name, launches, placeholders, source_frame, source_line, val
from ascend_compile.fx.trace import trace_function
from ascend_compile.ops import Op
from ascend_compile.viewer.history import History, Line, Snapshot


class _Code(str):
    __repr__ = str.__str__


class Historian:
    def __init__(self, job: Job, graph: Graph) -> None:
        self._job, self._graph = job, graph
        self._expanded: dict[str, int] = {}
        self._snapshots: list[Snapshot] = []
        named = zip(placeholders(graph), placeholders(job.dynamo.graph), strict=True)
        self._names = {node: _identifier(input_name(theirs), graph) for node, theirs in named}
        if len(set(self._names.values())) < len(self._names):
            self._names = {}
        self.record("trace", "aten")

    def launches(self, node: Node) -> int:
        if not (body := self._job.body_of(node.target)):
            return launches(node)
        leaves, shape = tree_flatten(map_arg((node.args, node.kwargs), val))
        tensors = {i: leaf.detach() for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}

        def call(*given: torch.Tensor) -> Any:
            passed = dict(zip(tensors, given, strict=True))
            args, kwargs = tree_unflatten([passed.get(i, leaf) for i, leaf in enumerate(leaves)], shape)
            return body(*args, **kwargs)

        if (key := repr((node.target, leaves))) not in self._expanded:
            self._expanded[key] = sum(map(launches, trace_function(call, [*tensors.values()]).graph.nodes))
        return self._expanded[key]

    def record(self, name: str, stage: str) -> None:
        lines = [self._line(node) for node in self._graph.nodes]
        if not self._snapshots or lines != self._snapshots[-1].lines:
            self._snapshots.append(Snapshot(name, stage, lines))

    def finish(self) -> History:
        sources = {}
        for trace in {node.meta.get("stack_trace") for node in self._job.dynamo.graph.nodes}:
            if frame := source_frame(trace):
                sources[str(source_line(trace))] = [frame[0], linecache.getline(*frame).strip()]
        most = self._job.tokens[1] if self._job.tokens else None
        allocated = sum(allocated_bytes(node, most) for node in self._graph.nodes)
        return History(self._snapshots, sources, allocated // most if most else 0)

    def _line(self, node: Node) -> Line:
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: _Code(self._name(source)))
        arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return Line(
            self._name(node),
            _op(node),
            self._with_tokens(", ".join(arguments)),
            [self._name(source) for source in node.all_input_nodes],
            self._with_tokens(_type(val(node))),
            self.launches(node),
            *(node.meta.get(key) for key in ("source", "layer", "fusion")),
        )

    def _name(self, node: Node) -> str:
        return self._names.get(node, node.name)

    def _with_tokens(self, text: str) -> str:
        return re.sub(r"\b[su]\d+\b", "T", text) if self._job.tokens else text


def _identifier(name: str, graph: Graph) -> str:
    name = re.sub(r"\W", "_", name)
    is_free = name.isidentifier() and name not in graph._graph_namespace._used_names
    return name if is_free and not keyword.iskeyword(name) else f"input_{name}"


def _op(node: Node) -> str:
    target = node.target
    if node.op != "call_function":
        return {"placeholder": "input", "get_attr": "constant"}.get(node.op, node.op)
    if isinstance(target, Op):
        return node.meta.get("kernel", f"ops::{target}").replace("::", ".")
    if isinstance(target, OpOverload):
        return str(target.overloadpacket)
    return "getitem" if target is operator.getitem else getattr(target, "__name__", "call")


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_type, value))})"
    return "None" if value is None else type(value).__name__
