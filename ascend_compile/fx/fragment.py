"""A few nodes kept outside their graph, to be put back, swapped in or run by themselves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ascend_compile.fx import sizes
from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import erase_unused, is_item, is_launch, placeholders, reachable
from ascend_compile.fx.trace import trace_function


def between(inputs: Iterable[Node], outputs: Iterable[Node]) -> list[Node]:
    """The nodes that compute `outputs` from `inputs`, in order."""
    boundary = set(inputs)
    return sorted(
        reachable(outputs, lambda node: () if node in boundary else node.all_input_nodes) - boundary
    )


def tensor_arguments(args: Any) -> list[Node]:
    """The inputs of one of our ops, in the order in which its fragments take them."""
    return [value for value in args.values() if isinstance(value, Node)]


@dataclass(frozen=True)
class Fragment:
    """A small graph whose inputs and results stand for nodes of a larger one."""

    graph: Graph

    @classmethod
    def cut(cls, inputs: Sequence[Node], outputs: Sequence[Node | None]) -> "Fragment":
        """Copy the nodes between `inputs` and `outputs`, with the originals in place of our ops."""
        graph = Graph()
        copies: dict[Node, Any] = {}
        for i, node in enumerate(inputs):
            copies[node] = graph.placeholder(f"input_{i}")
            copies[node].meta = dict(node.meta)
        for node in between(inputs, filter(None, outputs)):
            if made := facts(node).rewritten:
                copies[node] = cls(made.original).paste(
                    graph, [copies[n] for n in tensor_arguments(node.kwargs)]
                )
            elif is_item(node) and isinstance(pasted := copies[node.all_input_nodes[0]], list):
                copies[node] = pasted[node.args[1]]  # type: ignore[index]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([node and copies[node] for node in outputs])
        return cls(graph)

    @classmethod
    def trace(cls, function: Callable[..., Sequence[object]], inputs: Sequence[Any]) -> "Fragment":
        # A tensor that is passed twice would otherwise be traced as one input.
        graph = trace_function(lambda *args: list(function(*args)), [x.detach() for x in inputs]).graph
        graph.set_codegen(type(Graph()._codegen)())
        sizes.inline(graph, free_symbols(inputs))
        erase_unused(graph.nodes)
        return cls(graph)

    def paste(self, graph: Graph, inputs: Sequence[Node]) -> list[Node | None]:
        """Copy the nodes to the graph's insertion point, and return the outputs."""
        outputs: Any = graph.graph_copy(self.graph, dict(zip(placeholders(self.graph), inputs, strict=True)))
        return list(outputs)

    def launching(self) -> list[Node]:
        return [node for node in self.graph.nodes if is_launch(node)]

    def copy(self) -> Graph:
        graph = Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return graph
