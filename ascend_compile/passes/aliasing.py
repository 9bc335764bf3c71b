"""Which nodes may share memory, and which write to it. Every doubt counts as a yes."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import is_aten, is_item, reachable, val
from ascend_compile.ops import Op
from ascend_compile.vendor.table import has_honest_schema, written_arguments

_RAW_VIEWS = ("as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias", "sym_storage_offset")
_REINTERPRETATIONS = (torch.ops.aten.view.dtype, torch.ops.aten.view_as_complex.default)

Buffer = Node | str
"""A block of memory, named by the node that allocates it."""
_INPUTS = _ANY_INPUT, _READ_ONLY_INPUT = "inputs", "read-only inputs"


def written(node: Node) -> list[Node]:
    """The inputs that the node may write to."""
    if node.op != "call_function" or is_item(node) or isinstance(node.target, Op):
        return []
    if isinstance(node.target, OpOverload):
        leaves = tree_leaves(written_arguments(node.target, node.args, node.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Node)]
    return _tensor_inputs(node)


def has_trusted_schema(node: Node) -> bool:
    """Whether we can believe what the op's schema says of its views and writes."""
    target = node.target
    if isinstance(target, OpOverload):
        is_in_a_kernel = facts(node).fusion is not None  # whose author vouches for it
        return is_in_a_kernel or has_honest_schema(target)
    return isinstance(target, Op) or is_item(node)


def aliased(node: Node) -> list[Node]:
    """The inputs whose memory the node's result may share."""
    target = node.target
    if node.op != "call_function" or isinstance(target, Op):
        return []
    if not isinstance(target, OpOverload) or not has_trusted_schema(node):
        return _tensor_inputs(node)
    if target.is_view or is_aten(node, "type_as"):
        return _tensor_inputs(node)[:1]
    if facts(node).is_view or torch.Tag.maybe_aliasing_or_mutating in target.tags:
        return written(node) or _tensor_inputs(node)
    return written(node)


def is_fresh(node: Node) -> bool:
    """Whether an op of this graph made the node's memory."""
    call = node.all_input_nodes[0] if is_item(node) else node
    return call.op == "call_function" and has_trusted_schema(call) and not aliased(call)


def owners(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that may have brought these values' memory into the graph."""
    return reachable(nodes, aliased)


def written_owners(graph: Graph) -> set[Node]:
    """The nodes whose memory the graph may write to."""
    return owners(target for node in graph.nodes for target in written(node))


def reads_raw_memory(node: Node) -> bool:
    """Whether the node addresses its input's storage, so that values outside the input can matter."""
    return is_aten(node, *_RAW_VIEWS)


class Memory:
    """Answers a pass's questions about one graph's memory, after one walk in each direction.

    With `exact_results`, the graph's caller counts as a reader of its results' strides.
    """

    def __init__(self, graph: Graph, exact_results: bool = False) -> None:
        self._buffers: dict[Node, frozenset[Buffer]] = {}
        self._writers: dict[Buffer, list[Node]] = defaultdict(list)
        self._opaque = [
            node
            for node in graph.nodes
            if isinstance(node.target, OpOverload) and not has_trusted_schema(node)
        ]
        sources = {node: aliased(node) for node in graph.nodes}
        for node, shared in sources.items():
            # A caller may pass one tensor as any two inputs.
            own = frozenset([_ANY_INPUT if node.op == "placeholder" else node])
            own = frozenset([_READ_ONLY_INPUT]) if facts(node).is_read_only else own
            self._buffers[node] = self.buffers(shared) or own
            for buffer in self.buffers(written(node)):
                self._writers[buffer].append(node)

        self.last_reader = {node: node for node in sources}
        """For each node, the last one that may see its result, directly or through views."""
        self.layout_reader: dict[Node, Node] = {}
        """For each node that has one, a reader to which the result's strides or offset matter."""
        for node in reversed(sources):
            is_exact = node.op == "output" and exact_results
            minds_layout = is_exact or reads_raw_memory(node) or node.target in _REINTERPRETATIONS
            for source in node.all_input_nodes:
                is_shared = source in sources[node]
                last = self.last_reader[node] if is_shared else node
                self.last_reader[source] = max(self.last_reader[source], last)
                if reader := node if minds_layout else is_shared and self.layout_reader.get(node):
                    self.layout_reader[source] = reader

    def buffers(self, nodes: Iterable[Node]) -> frozenset[Buffer]:
        """The buffers that these nodes may use. Two values overlap only if they have one in common."""
        return frozenset().union(*(self._buffers.get(node, (node,)) for node in nodes))

    def is_returned(self, node: Node) -> bool:
        return self.last_reader[node].op == "output"

    def writers(self, buffers: Iterable[Buffer], start: Node | None = None) -> Iterator[Node]:
        """For each buffer, the first node that may write to it, from `start` on."""
        for found in (self._writers.get(buffer, []) for buffer in buffers):
            at = bisect.bisect_left(found, start) if start else 0
            yield from found[at : at + 1]

    def hidden_writer(self, nodes: Iterable[Node], start: Node, end: Node) -> Node | None:
        """An op between two nodes that may write to these values without being given them.

        That can be any op that we do not know, and any of the graph's inputs: vLLM's weight offload refills a
        layer's weights in an op that takes only the hidden states.
        """
        if self.buffers(nodes).isdisjoint(_INPUTS):
            return None
        return next((node for node in self._opaque if start < node < end), None)

    def may_change(self, nodes: Collection[Node], start: Node, end: Node) -> bool:
        """Whether anything from `start` to `end` may write to these values."""
        writers = self.writers(self.buffers(nodes), start)
        return any(node <= end for node in writers) or bool(self.hidden_writer(nodes, start, end))

    def note_replacement(self, old: Node, new: Node) -> None:
        """Keeps the answers safe when `new` takes over the users of `old`."""
        self._buffers[new] = self.buffers([old, new])
        self.last_reader[new] = max(self.last_reader.get(node, node) for node in (old, new))
        if old in self.layout_reader:
            self.layout_reader[new] = self.layout_reader[old]


def readers(node: Node) -> set[Node]:
    """Every node that may see the memory that `node` owns."""
    views = reachable([node], lambda source: (user for user in source.users if source in aliased(user)))
    return {user for view in views for user in view.users}


def _tensor_inputs(node: Node) -> list[Node]:
    return [
        source
        for source in node.all_input_nodes
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(val(source)))
    ]
