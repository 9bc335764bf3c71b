"""A digest of a Dynamo graph that ignores names, so that identical layers compile once."""

import hashlib
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from ascend_compile.backend.job import Unidentifiable
from ascend_compile.fx.nodes import source_line

# Code from these changes only with a version that the cache key holds.
_VERSIONED_MODULES = ("torch", "_operator", "builtins", "math")
_LITERALS = (
    *(bool, int, float, complex, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def fingerprint(module: GraphModule, inputs: Sequence[Any]) -> str:
    index = {node: i for i, node in enumerate(module.graph.nodes)}
    aliases: dict[Hashable, str] = {}
    texts: dict[Hashable, str] = {}

    def size(value: object) -> object:
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        node: Any = value.node
        expr = node.expr
        if expr not in texts:
            # Symbols are numbered as they appear. Their ranges count, since rules may rely on them.
            names = {}
            for symbol in sorted(expr.free_symbols, key=str):
                bounds = node.shape_env.var_to_range.get(symbol)
                names[str(symbol)] = aliases.setdefault(symbol, f"#{len(aliases)} in {bounds}")
            texts[expr] = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(expr))
        return texts[expr]

    def example(value: object) -> Any:
        if isinstance(value, torch.Tensor):
            strides = value.stride() if value.layout == torch.strided and not value.is_nested else ()
            layout = [size(n) for n in (*value.shape, *strides)]
            return type(value).__name__, value.dtype, value.device, value.requires_grad, layout
        return (
            size(value)
            if isinstance(value, (*_LITERALS, *torch.types.py_sym_types))
            else type(value).__name__
        )

    def argument(value: object) -> Any:
        if isinstance(value, Node):
            return "%", index[value]
        if not isinstance(value, _LITERALS):
            raise Unidentifiable(f"the graph holds a {type(value).__name__}")
        return value

    parts: list[object] = [map_aggregate(list(inputs), example)]
    for node in index:
        if node.op != "placeholder":
            result = map_aggregate(node.meta.get("example_value"), example)
            arguments = map_aggregate((node.args, node.kwargs), argument)
            parts.append((_target(node), arguments, result, source_line(node.meta.get("stack_trace"))))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _target(node: Node) -> str:
    target = node.target
    if node.op in ("call_method", "output"):
        return f"{node.op} {target}"
    if isinstance(target, OpOverload):
        return str(target._schema)
    if isinstance(target, OpOverloadPacket):
        return str([str(schema) for schema in target._schemas.values()])
    module = getattr(target, "__module__", None) or getattr(
        getattr(target, "__objclass__", None), "__module__", ""
    )
    if node.op != "call_function" or module.partition(".")[0] not in _VERSIONED_MODULES:
        raise Unidentifiable(f"the graph uses {getattr(target, '__name__', target)}, whose code may change")
    return f"{module}.{getattr(target, '__qualname__', '')}.{target.__name__}"  # type: ignore[union-attr]
