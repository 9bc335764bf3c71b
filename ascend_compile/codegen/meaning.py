"""What a torch op does to a row, as a function from its arguments to values of a row program."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ascend_compile.codegen.reader import Reader
from ascend_compile.fx.nodes import arguments, describe
from ascend_compile.ops.kernel import require


@dataclass(frozen=True)
class Meaning:
    """`compute` takes a reader, the node, and then as many of the op's arguments as it has parameters.

    It gives a value for each result, or None for one that it cannot give. Every argument that it neither
    takes in order nor names as a keyword must have its default, so a new option is never ignored.
    """

    ops: Collection[str]
    compute: Callable[..., Any]
    topic: str | None
    """For the kernel's name. An op that only moves or casts its values has none."""
    launches: int = 1
    is_triton: bool = False

    def __call__(self, reader: Reader, node: Node) -> Any:
        code, target = self.compute.__code__, node.target
        count, named = code.co_argcount - 2, arguments(node)
        keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        for argument in target._schema.arguments[count:]:  # type: ignore[union-attr]
            is_covered = argument.name in keywords or named[argument.name] == argument.default_value
            require(is_covered, f"{describe(node)} is given {argument.name}")
        values = [*named.values()][:count]
        return self.compute(reader, node, *values, **{key: named[key] for key in keywords if key in named})


def means(*ops: str, topic: str | None = None, **facts: Any) -> Callable[[Callable[..., Any]], Meaning]:
    return lambda compute: Meaning(ops, compute, topic, **facts)
