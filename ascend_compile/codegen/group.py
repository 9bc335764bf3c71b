"""Gathers neighbouring row-wise launches, which can all run where the last of them stands."""

import math
from collections.abc import Collection, Sequence

from torch import SymFloat, Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ascend_compile.codegen import fused_ops, torch_ops
from ascend_compile.codegen.builder import RowValue
from ascend_compile.codegen.meaning import Meaning
from ascend_compile.codegen.program import DTYPES, dtype_name
from ascend_compile.codegen.reader import Reader
from ascend_compile.fx.facts import facts
from ascend_compile.fx.nodes import describe, first_input, is_item, is_launch, op_name, results, val
from ascend_compile.fx.sizes import Size, static
from ascend_compile.ops import declared_in
from ascend_compile.ops.kernel import Declined, require
from ascend_compile.passes import aliasing
from ascend_compile.passes.aliasing import Memory
from ascend_compile.passes.folds import weight_of
from ascend_compile.passes.matching import is_reshape, only_user

MEANINGS = {op: meaning for meaning in declared_in((torch_ops, fused_ops), Meaning) for op in meaning.ops}


def meaning_of(node: Node) -> Meaning | None:
    name = op_name(node)
    return MEANINGS.get(name.removesuffix("_") if name.startswith("aten::") else name)


def is_view(node: Node) -> bool:
    """Whether the node only gives another name to its first input, or to a part of it."""
    if is_item(node):
        return True
    is_op = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_op and not is_launch(node) and bool(aliasing.aliased(node)) and not aliasing.written(node)


class Group:
    """The launches from a first one on, up to the first node that they can neither take in nor pass."""

    def __init__(self, nodes: Sequence[Node], reader: Reader, memory: Memory) -> None:
        self.reader, self._memory = reader, memory
        self.members: list[Node] = []
        self.marks: list[tuple[int, int]] = []
        """How many cache writes and topics the reader had after each member."""
        self._reads, self._caches = set[Node](), set[Node]()
        for node in nodes:
            if is_view(node) and self.reader.inside.keys().isdisjoint(node.all_input_nodes[1:]):
                self._follow(node)
            elif not self._takes(node) and not (self.members and self._passes(node)):
                break

    def _follow(self, view: Node) -> None:
        inside = self.reader.inside
        if (source := first_input(view)) not in inside:
            return
        try:
            if isinstance(inside[source], Declined):
                raise inside[source]
            inside[view] = inside[source][view.args[1]] if is_item(view) else self._values(view)
        except Declined as obstacle:  # which matters only to a member that reads it
            inside[view] = obstacle

    def _takes(self, node: Node) -> bool:
        reader = self.reader
        if (
            is_view(node)
            or not (meaning := meaning_of(node))
            or all(x in self.reader.fixed for x in node.all_input_nodes)
        ):
            return False
        mark = len(reader.cache_writes), len(reader.topics)
        try:
            tensors = [
                x
                for x in tree_leaves([val(x) for x in (node, *node.all_input_nodes)])
                if isinstance(x, Tensor)
            ]
            require(len({x.device for x in tensors}) == 1, "its tensors are on several devices")
            inputs = map(val, node.all_input_nodes)
            require(not any(isinstance(x, SymFloat) for x in inputs), "an operand is a run-time number")
            values = self._values(node)
            self._note_memory(node, writes_a_cache=len(reader.cache_writes) > mark[0])
        except Declined:  # it is simply not row-wise work of this group
            del reader.cache_writes[mark[0] :], reader.topics[mark[1] :]
            return False
        reader.inside[node] = values
        if meaning.topic is not None:
            reader.topics.append(meaning.topic or torch_ops.plain_name(node))
        self.members.append(node)
        self.marks.append((len(reader.cache_writes), len(reader.topics)))
        return True

    def _values(self, node: Node) -> object:
        meaning = meaning_of(node)
        require(meaning, f"{describe(node)} is not row-wise")
        assert meaning
        made = meaning.compute(self.reader, node)
        if isinstance(made, RowValue):
            return self._as_result(made, val(node))
        return [
            item and self._as_result(value, val(item))
            for value, item in zip(made or (), results(node) if made else (), strict=True)
        ]

    def _as_result(self, value: RowValue | None, tensor: Tensor) -> RowValue:
        require(value, "a result that only the vendor's kernel gives is used")
        require(dtype_name(tensor.dtype) in DTYPES, f"generated kernels have no {tensor.dtype}")
        assert value
        self.reader.axis_of(value, tensor)
        return value.to(dtype_name(tensor.dtype))

    def _note_memory(self, node: Node, writes_a_cache: bool) -> None:
        """Unlike other inputs, a paged cache is taken to overlap only what was seen in its storage."""
        written = aliasing.written(node)
        if not writes_a_cache:
            require(all(_is_last_use(x, node) for x in written), "others see what it writes in place")
            written = []
        reads = aliasing.owners(
            weight_of(x, self.reader.folds) for x in node.all_input_nodes if x not in written
        )
        caches = aliasing.owners(written)
        require(
            _storages(self._reads | reads).isdisjoint(_storages(self._caches | caches)),
            "a cache is also read",
        )
        require(self._caches.isdisjoint(caches), "a cache is written twice")
        self._reads |= reads
        self._caches |= caches

    def _passes(self, node: Node) -> bool:
        """Whether the members may run after this node."""
        if node.op == "get_attr":
            return True
        if node.op != "call_function" or not aliasing.has_trusted_schema(node):
            return False
        buffers = self._memory.buffers
        return not (
            any(source in self.reader.inside for source in node.all_input_nodes)
            or buffers(aliasing.written(node)) & buffers(self._reads)
            or buffers(node.all_input_nodes) & buffers(self._caches)
        )


def _storages(nodes: Collection[Node]) -> set[Node | int]:
    return {node if (storage := facts(node).storage) is None else storage for node in nodes}


def tokens_at(node: Node, known: int | None, is_symbolic: bool) -> Size | None:
    """The number of tokens, for a group that starts at this node."""
    tensors = [
        x for x in tree_leaves([val(x) for x in (node, *node.all_input_nodes)]) if isinstance(x, Tensor)
    ]
    if symbolic := [size for tensor in tensors for size in tensor.shape if static(size) is None]:
        return symbolic[0]
    if is_symbolic or not tensors or not math.prod(tensors[0].shape):
        return None
    return known or next((size for size in tensors[0].shape[:-1] if size != 1), 1)


def _is_last_use(target: Node, writer: Node) -> bool:
    """Whether nothing but the result of `writer` can show that it wrote over `target`."""
    while only_user(target) is writer or (is_item(writer) and all(map(is_item, target.users))):
        if not aliasing.has_trusted_schema(target):
            return False
        if not aliasing.aliased(target):
            return True
        if not (is_item(target) or is_reshape(target) or aliasing.written(target) == [first_input(target)]):
            return False
        target, writer = first_input(target), target
    return False
