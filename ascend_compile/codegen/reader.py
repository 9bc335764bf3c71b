"""Reads a graph's tensors as rows, one for each token, for one group of nodes.

A size that is symbolic shows where a tensor's tokens are. Among static sizes we must guess. A wrong guess
only makes a poor kernel or none, because each op is checked against the dimension that was chosen.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from ascend_compile.codegen.builder import Builder, RowValue, Shape
from ascend_compile.codegen.program import DTYPES, Dims, Operand, Store, coalesce, dtype_name
from ascend_compile.fx.nodes import describe, first_input, val
from ascend_compile.fx.sizes import Size, evaluate, static
from ascend_compile.ops.kernel import Declined, require
from ascend_compile.passes.folds import stage_of

_UNNAMED = "x"


@dataclass(frozen=True)
class Given:
    """Where an operand comes from."""

    node: Node
    kind: str
    axis: int = 0
    """The dimension of its tokens."""
    plane: int | None = None
    """Set if it is only `node[plane]`."""


class Reader:
    """Gives each node as a value: what the group computes, or else an operand of its kernel."""

    def __init__(
        self, tokens: Size, fixed: Collection[Node], folds: Collection[Node], counts_rows: bool = False
    ) -> None:
        """`fixed` are the model's own tensors, which have no tokens. The kernel computes `folds`.

        If `tokens` is a multiple of the batch, `counts_rows` makes each of those rows a token of its own.
        """
        self.builder = Builder()
        self.given: dict[Given, int] = {}
        self.inside: dict[Node, Any] = {}
        """The value or values of each node that the group computes, or why a view of one has none."""
        self.cache_writes: list[Store] = []
        self.topics: list[str] = []
        self.fixed, self.folds, self._count = fixed, folds, static(tokens)
        self._symbols = set() if self._count else {_factors(tokens)[1]}
        self._unit = _factors(tokens)[0] if counts_rows and not self._count else 1

    # Tensors

    def rows(self, node: Node, name: str = _UNNAMED, axis: int | None = None) -> RowValue:
        if node in self.inside:
            if isinstance(value := self.inside[node], Declined):
                raise value
            require(self._count == 1 or axis in (None, self.axis(node)), "an op runs across tokens")
            return self._renamed(value, name)
        require(node not in self.fixed, f"{describe(node)} has no row for each token")
        axis = self.axis(node) if axis is None else axis
        shape = self.shape(val(node), axis)
        require(shape[axis] == 1 or is_leading(val(node), axis), "a token's rows are not together")
        return self._renamed(self.builder.load(self._operand(Given(node, "rows", axis), shape), shape), name)

    def vectors(self, node: Node, name: str = _UNNAMED) -> RowValue:
        """For an op over the last dimension."""
        value = self.rows(node, name)
        self.dim(node, -1)
        return value

    def shared(self, node: Node, name: str = "weight") -> RowValue:
        if node in self.folds:
            value, (op, number, dtype) = self.shared(first_input(node), name), stage_of(node)
            return (value if op == "to" else value.map(op, number)).to(dtype).reshape(val(node).shape)
        shape = _static(val(node).shape)
        return self._renamed(self.builder.load(self._operand(Given(node, "shared"), shape), shape), name)

    def optional(self, node: Node | None, name: str) -> RowValue | None:
        return None if node is None else self.shared(node, name)

    def table(self, node: Node, name: str = "table") -> int:
        require(val(node).ndim == 2, "a table is not a matrix")
        return self._operand(Given(node, "table"), _static(val(node).shape[1:]), name)

    def indices(self, node: Node, name: str) -> list[RowValue]:
        """A vector with an index for each token, or each row of a matrix of them."""
        ndim = val(node).ndim
        require(ndim in (1, 2) and self._per_token(val(node).shape[-1]) == 1, "a token has several indices")
        if ndim == 1:
            value = self.rows(node, name, axis=0)
            steps = self.builder.steps
            step = steps[value.index]
            # The self-check must be able to choose them, to keep them in range.
            require(
                steps[step.args[0] if step.op == "cast" else value.index].op == "load", "an index is computed"
            )
            return [value]
        planes = (Given(node, "rows", plane=i) for i in range(_static(val(node).shape[:1])[0]))
        return [self.builder.load(self._operand(plane, (1,), name), (1,)) for plane in planes]

    def write_cache(self, node: Node, name: str, value: RowValue, slot: RowValue) -> None:
        """`node` is paged: its first two dimensions count pages, and the rows of one."""
        operand = self._operand(Given(node, "cache"), _static(val(node).shape[2:]), name)
        require(self.builder.operands[operand].width == value.width, "a cache's row is not one token's")
        require(all(store.operand != operand for store in self.cache_writes), "a cache is written twice")
        self.cache_writes.append(Store(operand, value.index, slot.index))

    def broadcast(self, result: Node, operands: Sequence[object]) -> list[Any]:
        """The operands of an elementwise op, of which numbers stay as they are."""
        nodes = [each for each in operands if isinstance(each, Node)]
        require(all(isinstance(val(node), Tensor) for node in nodes), "an operand is a run-time number")
        require(all(isinstance(each, Node | int | float) for each in operands), "an operand is a size")
        rank = val(result).ndim
        whole = [n for n in nodes if val(n).ndim == rank and n not in self.fixed and self._has_tokens(n)]
        lead = next((node for node in nodes if node in self.inside), whole[0] if whole else result)
        from_end = val(lead).ndim - self.axis(lead)

        aligned = [val(node).shape[-from_end] for node in nodes if val(node).ndim >= from_end]
        self._tie(aligned)

        def read(node: Node) -> RowValue:
            shape, axis = val(node).shape, val(node).ndim - from_end
            if node in self.inside:
                return self.rows(node, axis=axis)
            if self._count == 1:
                is_shared = node in self.fixed or (len(shape) < rank and 1 not in shape)
                return self.shared(node) if is_shared else self.rows(node)
            return self.shared(node) if axis < 0 or static(shape[axis]) == 1 else self.rows(node, axis=axis)

        return [read(each) if isinstance(each, Node) else each for each in operands]

    # Sizes

    def same_tokens(self, *nodes: Node) -> None:
        """An op requires these to have the same tokens, although tracing may have given each a symbol."""
        self._tie([size for node in nodes for size in val(node).shape])

    def _tie(self, sizes: Sequence[Size]) -> None:
        factors = {_factors(size) for size in sizes if static(size) is None}
        symbols = {symbol for _, symbol in factors}
        if symbols & self._symbols and len({count for count, _ in factors}) == 1:
            self._symbols |= symbols

    def axis(self, node: Node) -> int:
        """The dimension of the node's tokens."""
        tensor = val(node)
        require(isinstance(tensor, Tensor) and tensor.ndim, "a value has no dimension of tokens")
        if self._count == 1:
            return 0
        if isinstance(value := self.inside.get(node), RowValue):
            return self.axis_of(value, tensor)
        dims = [
            dim
            for dim, size in enumerate(tensor.shape)
            if (count := self._per_token(size)) and (count == 1 or is_leading(tensor, dim))
        ]
        require(dims, f"{describe(node)} has no row for each token")
        return max(dims, key=lambda dim: evaluate(tensor.stride(dim)))

    def leading_axis(self, node: Node) -> int:
        """The same, for an op that takes the tokens to be outermost."""
        axis = next((dim for dim, size in enumerate(val(node).shape) if static(size) != 1), 0)
        return 0 if self._count == 1 else axis

    def axis_of(self, value: RowValue, tensor: Tensor) -> int:
        """Raises Declined unless the value is the tensor's share for one token."""
        pairs = zip(tensor.shape, value.shape, strict=False)
        axis = next((dim for dim, (size, own) in enumerate(pairs) if static(size) != own), 0)
        require(tensor.ndim and self.shape(tensor, axis) == value.shape, "an op runs across tokens")
        return axis

    def dim(self, node: Node, dim: int) -> int:
        """A dimension along which an op works."""
        dim %= max(val(node).ndim, 1)
        require(dim != self.axis(node), "an op runs across tokens")
        return dim

    def shape(self, tensor: Tensor, axis: int) -> Shape:
        count = self._per_token(tensor.shape[axis])
        require(count, "a tensor has no row for each token")
        return _static([*tensor.shape[:axis], count, *tensor.shape[axis + 1 :]])

    def reshaped(self, source: Node, result: Tensor) -> RowValue:
        value, before, axis = self.rows(source), val(source), self.axis(source)
        require(result.ndim, "a value has no dimension of tokens")
        if self._count == 1:
            return value.reshape(_static(result.shape))
        old, new = ([dim for dim, n in enumerate(x.shape) if static(n) != 1] for x in (before, result))
        place = old.index(axis)
        heads = [[static(x.shape[dim]) for dim in dims[:place]] for x, dims in ((before, old), (result, new))]
        require(heads[0] == heads[1] and place < len(new), "a reshape mixes the rows of different tokens")
        return value.reshape(self.shape(result, new[place]))

    def _has_tokens(self, node: Node) -> bool:
        return any(map(self._per_token, val(node).shape))

    def _per_token(self, size: Size) -> int | None:
        if (number := static(size)) is not None:
            return number // self._count if self._count and number % self._count == 0 else None
        count, symbol = _factors(size)
        return count // self._unit if symbol in self._symbols and count % self._unit == 0 else None

    def _operand(self, given: Given, shape: Shape, name: str = _UNNAMED) -> int:
        if given not in self.given:
            require(given.node not in self.inside, "every token needs the whole of a value")
            require(given.node not in self.folds, "a table is computed from a weight")
            tensor, dtype = val(given.node), dtype_name(val(given.node).dtype)
            require(dtype in DTYPES, f"generated kernels have no {dtype}")
            require(not tensor.is_conj() and not tensor.is_neg(), "a tensor is lazily negated")
            page_rows = _static(tensor.shape[1:2])[0] if given.kind == "cache" else 0
            operand = Operand(name, given.kind, dtype, self._dims(given, shape), page_rows)
            self.given[given] = self.builder.operand(operand)
        return self.given[given]

    def _dims(self, given: Given, shape: Shape) -> Dims:
        if given.plane is not None:
            return ()
        tensor = val(given.node)
        first = {"table": 1, "cache": 2}.get(given.kind, 0)
        used = [dim for dim in zip(shape, tensor.stride()[first:], strict=True) if dim[0] != 1]
        require(all(static(stride) is not None for _, stride in used), "a row's strides depend on the batch")
        return coalesce((size, evaluate(stride)) for size, stride in used)

    def _renamed(self, value: RowValue, name: str) -> RowValue:
        """The first op that has a name for a value gives it to the operand that the value starts from."""
        steps, operands = self.builder.steps, self.builder.operands
        step = steps[value.index]
        while step.args:
            step = steps[step.args[0]]
        if step.op == "load" and operands[step.numbers[0]].name == _UNNAMED:
            operands[step.numbers[0]] = operands[step.numbers[0]]._replace(name=name)
        return value


def is_leading(tensor: Tensor, axis: int) -> bool:
    return all(static(size) == 1 for size in tensor.shape[:axis])


def _factors(size: Any) -> tuple[int, object]:
    count, symbol = size.node.expr.as_coeff_Mul()
    return int(count), symbol


def _static(sizes: Sequence[Any]) -> Shape:
    numbers = [static(size) for size in sizes]
    require(all(numbers), "a row's size is zero, or not known at compile time")
    return tuple(filter(None, numbers))
