"""Symbolic sizes. Nothing here adds a guard, because vLLM would never check it."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ascend_compile.fx.nodes import placeholders, val

Size = int | SymInt
_GENERIC_SIZE = 16


def static(size: Size) -> int | None:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def same_size(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    with disable_proxy_modes_tracing():  # a kernel's trace cannot record a size from outside it
        return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def evaluate(size: Size, symbols: int | None = None) -> int:
    """The size with every symbol set to `symbols`, or else to the value that it had while tracing."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    expr, env = node.expr, node.shape_env
    hints = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val  # torch 2.10
    return int(
        expr.xreplace({s: sympy.Integer(symbols or hints.get(s, _GENERIC_SIZE)) for s in expr.free_symbols})
    )


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, apart from dimensions of size 1."""
    dims = [dim for dim, size in enumerate(a.shape) if static(size) != 1]
    return all(evaluate(a.stride(dim)) == evaluate(b.stride(dim)) for dim in dims)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    expected = 1
    for step, size in sorted(zip(map(evaluate, tensor.stride()), map(evaluate, tensor.shape), strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return True


def inline(graph: Graph, known: Iterable[sympy.Symbol] | None = None) -> None:
    """Replace each size node that follows from the inputs, or from `known` symbols, by its value."""
    symbols = set(_origins(graph) if known is None else known)

    def follows(node: Node) -> bool:
        return isinstance(size := val(node), SymInt) and size.node.expr.free_symbols <= symbols

    def value(node: Node) -> Any:
        if not follows(node):
            return node
        return val(node) if (number := static(val(node))) is None else number

    for node in graph.nodes:
        if any(map(follows, node.all_input_nodes)):
            node.args, node.kwargs = map_arg(node.args, value), map_arg(node.kwargs, value)
    for node in list(graph.nodes):
        if node.op == "call_function" and follows(node):
            graph.erase_node(node)


def _recorded(function: Any) -> Any:
    def call(x: object, dtype: object = None) -> Any:
        return (
            x.tracer.create_proxy("call_function", function, (x,), {})
            if isinstance(x, Proxy)
            else function(x)
        )

    return staticmethod(call)


class _Arithmetic(PythonReferenceAnalysis):
    """Adds the functions that torch's own class cannot record in a graph."""

    trunc_to_int, floor_to_int, ceil_to_int = map(_recorded, (math.trunc, math.floor, math.ceil))
    round_to_int, sqrt, to_dtype = map(_recorded, (round, math.sqrt, torch.sym_float))
    int_truediv = staticmethod(operator.truediv)


def bind(graph: Graph, tokens: Node | None = None) -> None:
    """Undo `inline`: compute each symbolic argument from the inputs, so that the graph can run.

    With `tokens`, that input is the value of every symbol.
    """
    origins, tracer = {} if tokens else _origins(graph), GraphAppendingTracer(graph)

    @functools.cache
    def node_for(expr: sympy.Expr) -> Any:
        if tokens and expr.is_symbol:
            return tokens
        if expr in origins:
            source, reader, dim = origins[expr]
            return source if reader is None else graph.call_function(reader, (source, dim))
        inputs = {symbol: Proxy(node_for(symbol), tracer) for symbol in expr.free_symbols}
        result = sympy_interp(_Arithmetic, inputs, expr)
        return result.node if isinstance(result, Proxy) else result

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            _map_sizes(node, lambda size: node_for(size.node.expr))


def specialise(graph: Graph, symbols: int | None) -> None:
    """Replace each symbolic argument by a number, as `evaluate` chooses it."""
    for node in graph.nodes:
        _map_sizes(node, lambda size: evaluate(size, symbols))


def take_tokens(graph: Graph, keeps_hints: bool) -> None:
    """Gives the graph a first input, for all its symbols to follow, unless they keep their traced values."""
    with graph.inserting_before(next(iter(graph.nodes))):
        tokens = graph.placeholder("tokens")
    if keeps_hints:
        specialise(graph, None)
    bind(graph, tokens)


def _map_sizes(node: Node, convert: Any) -> None:
    def visit(argument: object) -> Any:
        return convert(argument) if isinstance(argument, SymInt) else argument

    node.args, node.kwargs = map_aggregate(node.args, visit), map_aggregate(node.kwargs, visit)


def _origins(graph: Graph) -> Mapping[sympy.Expr, tuple[Node, Any, int]]:
    """For each symbol, an input that is that size, or else has it as a size or a stride."""
    found = {}
    for node in placeholders(graph):
        value = val(node)
        if isinstance(value, SymInt) and value.node.expr.is_symbol:
            found[value.node.expr] = (node, None, 0)
        elif isinstance(value, Tensor):
            aten = torch.ops.aten
            for reader, sizes in (aten.sym_size.int, value.shape), (aten.sym_stride.int, value.stride()):
                for dim, size in enumerate(sizes):
                    if isinstance(size, SymInt) and size.node.expr.is_symbol:
                        found.setdefault(size.node.expr, (node, reader, dim))
    return found
