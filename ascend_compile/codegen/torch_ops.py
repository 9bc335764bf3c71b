"""ATen's views, elementwise ops, reductions and look-ups, as steps of a row program."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from ascend_compile.codegen import formulas
from ascend_compile.codegen.builder import RowValue
from ascend_compile.codegen.meaning import means
from ascend_compile.codegen.program import COMPARISONS, FLOATS, dtype_name
from ascend_compile.codegen.reader import Reader
from ascend_compile.fx.nodes import arguments, describe, first_input, is_aten, op_name, val
from ascend_compile.fx.sizes import same_shape, static
from ascend_compile.ops.kernel import require
from ascend_compile.vendor import activations, opaque

Term = Node | float | None
_UNARY: dict[str, Callable[[RowValue], RowValue]] = {
    **{name: (lambda x, op=name: x.map(op)) for name in ("exp", "log", "sqrt", "rsqrt", "sigmoid", "erf")},
    "silu": formulas.silu,
    "tanh": lambda x: x.map("lt", 0).map("where", _tanh(x.map("abs")).map("neg"), _tanh(x.map("abs"))),
    "reciprocal": lambda x: x.builder.map("div", 1, x),
    "round": formulas.rounded,
    "relu": lambda x: x.map("maximum", 0),
    "square": lambda x: x * x,
}
_POWERS: dict[float, Callable[[RowValue], RowValue]] = {
    2: _UNARY["square"],
    3: lambda x: x * x * x,
    0.5: _UNARY["sqrt"],
    -0.5: _UNARY["rsqrt"],
    -1: _UNARY["reciprocal"],
}


def aten(*names: str) -> list[str]:
    return [f"aten::{name}" for name in names]


def plain_name(node: Node) -> str:
    """Without its namespace, or the mark of an op that works in place."""
    return op_name(node).partition("::")[2].removesuffix("_")


# Views and copies


@means(*aten("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"))
def reshape(reader: Reader, node: Node, x: Node, _: object = None, __: object = None) -> RowValue:
    require(val(x).dtype == val(node).dtype, f"{describe(node)} reinterprets memory")
    return reader.reshaped(x, val(node))


@means(*aten("alias", "detach", "contiguous", "clone"))
def copy(reader: Reader, node: Node, x: Node, *, memory_format: object = None) -> RowValue:
    return reader.rows(x)


@means(*aten("to", "_to_copy", "type_as"), *opaque.CAST.names)
def cast(
    reader: Reader, node: Node, x: Node, _: object = None, *, dtype: object = None, layout: object = None,
    device: object = None, copy: bool = False, memory_format: object = None,
) -> RowValue:  # fmt: skip
    value, wanted = reader.rows(x), dtype_name(val(node).dtype)
    is_defined = wanted in (*FLOATS, value.dtype) or {value.dtype, wanted} == {"int32", "int64"}
    require(is_defined or (wanted == "int8" and _fits_int8(x)), f"{describe(node)} may overflow or truncate")
    return value.to(wanted)


def _fits_int8(x: Node) -> bool:
    """Whether it is `clamp(round(y), -128, 127)`, or narrower."""
    if not (is_aten(x, "clamp") and is_aten(first_input(x), "round")):
        return False
    return all(type(limit := arguments(x)[end]) is int and -128 <= limit < 128 for end in ("min", "max"))


@means(*aten("slice"))
def slice_(
    reader: Reader, node: Node, x: Node, dim: int, start: object, end: object, step: object
) -> RowValue:
    if same_shape(val(x).shape, val(node).shape):
        return reader.rows(x)
    return reader.rows(x).slice(reader.dim(x, dim), *_numbers(start, end, step))


@means(*aten("narrow"))
def narrow(reader: Reader, node: Node, x: Node, dim: int, start: object, length: object) -> RowValue:
    start, length = _numbers(start, length)
    return reader.rows(x).slice(reader.dim(x, dim), start, start + length or None)


@means(*aten("select"))
def select(reader: Reader, node: Node, x: Node, dim: int, index: object) -> RowValue:
    if static(val(x).shape[dim]) == 1:
        return reader.reshaped(x, val(node))
    return _picked(reader.rows(x), reader.dim(x, dim), *_numbers(index))


@means(*aten("unbind"))
def unbind(reader: Reader, node: Node, x: Node, dim: int) -> list[RowValue]:
    return [_picked(reader.rows(x), reader.dim(x, dim), i) for i in range(len(val(node)))]


@means(*aten("split", "split_with_sizes", "chunk"))
def split(reader: Reader, node: Node, x: Node, _: object, dim: int) -> list[RowValue]:
    value, dim = reader.rows(x), reader.dim(x, dim)
    sizes = [part.shape[dim] for part in val(node)]
    return [value.slice(dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


@means(*aten("permute"))
def permute(reader: Reader, node: Node, x: Node, dims: Sequence[int]) -> RowValue:
    return reader.rows(x).permute(dims)


@means(*aten("transpose"))
def transpose(reader: Reader, node: Node, x: Node, first: int, second: int) -> RowValue:
    order = list(range(val(x).ndim))
    order[first], order[second] = order[second], order[first]
    return reader.rows(x).permute(order)


@means(*aten("expand"))
def expand(reader: Reader, node: Node, x: Node, _: object) -> RowValue:
    return reader.rows(x).expand(reader.shape(val(node), reader.axis(x) + val(node).ndim - val(x).ndim))


@means(*aten("cat", "concat"))
def cat(reader: Reader, node: Node, tensors: Sequence[Node], dim: int) -> RowValue:
    values = _alike(reader, tensors)
    return reader.builder.cat(values, reader.dim(tensors[0], dim))


@means(*aten("stack"))
def stack(reader: Reader, node: Node, tensors: Sequence[Node], dim: int) -> RowValue:
    dim %= val(node).ndim
    values = [each.reshape([*each.shape[:dim], 1, *each.shape[dim:]]) for each in _alike(reader, tensors)]
    return reader.builder.cat(values, dim)


# Elementwise


@means(*aten(*_UNARY), topic="")
def unary(reader: Reader, node: Node, x: Node) -> RowValue:
    return _UNARY[plain_name(node)](*_operands(reader, node, x, needs_floats=True))


@means(*aten("neg", "abs"), topic="")
def signed(reader: Reader, node: Node, x: Node) -> RowValue:
    return reader.builder.map(plain_name(node), *_operands(reader, node, x))


@means(*aten("gelu"), *activations.GELU.names, topic="gelu")
def gelu(reader: Reader, node: Node, x: Node, approximate: str) -> RowValue:
    return formulas.gelu(reader.rows(x), approximate)


@means(*aten("pow"), topic="")
def power(reader: Reader, node: Node, x: Term, exponent: Any) -> RowValue:
    require(isinstance(exponent, int | float) and exponent in _POWERS, f"no kernel has the power {exponent}")
    return _POWERS[exponent](*_operands(reader, node, x, needs_floats=True))


@means(*aten("add", "sub", "rsub"), topic="")
def add(reader: Reader, node: Node, x: Term, y: Term, alpha: Term) -> RowValue:
    name = plain_name(node)
    x, y, alpha = _operands(reader, node, *((y, x) if name == "rsub" else (x, y)), alpha)
    return reader.builder.map(name.removeprefix("r"), x, y if alpha == 1 else y * alpha)


@means(*aten("mul", "div", "maximum", "minimum"), topic="")
def binary(reader: Reader, node: Node, x: Term, y: Term) -> RowValue:
    return reader.builder.map(plain_name(node), *_operands(reader, node, x, y))


@means(*aten("clamp"), topic="clamp")
def clamp(reader: Reader, node: Node, x: Node, least: Term, most: Term) -> RowValue:
    bounds = {op: bound for op, bound in (("maximum", least), ("minimum", most)) if bound is not None}
    value, *limits = _operands(reader, node, x, *bounds.values())
    for op, limit in zip(bounds, limits, strict=True):
        value = value.map(op, limit)
    return value


@means(*aten(*COMPARISONS), topic="")
def compare(reader: Reader, node: Node, x: Node, y: Term) -> RowValue:
    dtype = val(x).dtype
    require(dtype.is_floating_point, "integers are compared one at a time")
    require(not isinstance(y, Node) or val(y).dtype == dtype, "a comparison mixes dtypes")
    a, b = reader.broadcast(node, [x, y])
    return a.map(plain_name(node), b if isinstance(b, RowValue) else _rounded(b, dtype))


@means(*aten("where"), topic="")
def where(reader: Reader, node: Node, condition: Node, x: Term = None, y: Term = None) -> RowValue:
    require(x is not None and val(node).dtype.is_floating_point, "where is not of floats")
    mask, *choices = reader.broadcast(node, [condition, x, y])
    require(mask.dtype == "bool", "the condition is not boolean")
    return mask.map(
        "where", *(each.to("float32") if isinstance(each, RowValue) else each for each in choices)
    )


# Reductions


@means(*aten("sum", "mean", "amax"), topic="")
def reduce(reader: Reader, node: Node, x: Node, dims: object = None, keepdim: bool = False) -> RowValue:
    last = val(x).ndim - 1
    require(
        isinstance(dims, Sequence) and [*dims] in ([-1], [last]), "a reduction is not over the last dimension"
    )
    value, name = reader.vectors(x), plain_name(node)
    result = value.mean() if name == "mean" else value.reduce(name.removeprefix("a"))
    if name == "amax":  # Triton's passes over a NaN
        result += value.map("ne", value).map("where", value, 0).reduce("sum")
    return result if keepdim else result.reshape(result.shape[:-1])


@means(*aten("softmax", "_softmax"), topic="softmax")
def softmax(reader: Reader, node: Node, x: Node, dim: int, *, half_to_float: bool = False) -> RowValue:
    require(dim in (-1, val(x).ndim - 1), "a reduction is not over the last dimension")
    value = reader.vectors(x)
    powers = (value - value.reduce("max")).map("exp").named("powers")
    return powers / powers.reduce("sum")


@means(*aten("layer_norm"), topic="layer_norm")
def layer_norm(
    reader: Reader,
    node: Node,
    x: Node,
    shape: Any,
    weight: Node | None,
    bias: Node | None,
    eps: object,
    _: bool,
) -> RowValue:
    require(len(shape) == 1, "a reduction is not over the last dimension")
    scaling = reader.optional(weight, "weight"), reader.optional(bias, "bias")
    return formulas.layer_norm(reader.vectors(x), *scaling, *_numbers(eps))


# Look-ups


@means(*aten("embedding"), topic="lookup")
def embedding(reader: Reader, node: Node, table: Node, index: Node, *, padding_idx: int) -> RowValue:
    return _look_up(reader, table, index)


@means(*aten("index_select"), topic="lookup")
def index_select(reader: Reader, node: Node, table: Node, dim: int, index: Node) -> RowValue:
    require(dim == 0, "it gathers columns")
    return _look_up(reader, table, index)


@means(*aten("index"), topic="lookup")
def index(reader: Reader, node: Node, table: Node, indices: Sequence[Node | None]) -> RowValue:
    require(len(indices) == 1 and indices[0], "it gathers columns")
    assert indices[0]
    return _look_up(reader, table, indices[0], from_the_end=True)


def _look_up(reader: Reader, table: Node, index: Node, from_the_end: bool = False) -> RowValue:
    operand, rows = reader.table(table), []
    for at in reader.indices(index, "index"):
        require(at.dtype in ("int32", "int64"), "a mask picks the rows")
        if from_the_end:
            (length,) = _numbers(val(table).shape[0])
            at = at.map("lt", 0).map("where", at + length, at).named("row")
        rows.append(reader.builder.lookup(operand, at).reshape([1] * val(index).ndim + [-1]))
    return reader.builder.cat(rows, 0)


def _operands(reader: Reader, node: Node, *operands: object, needs_floats: bool = False) -> list[Any]:
    """In the type that torch computes the node in."""
    dtype = dtype_name(val(node).dtype)
    require(dtype in FLOATS or not needs_floats, f"{describe(node)} is of integers")
    found = reader.broadcast(node, operands)
    return [x.to("float32" if dtype in FLOATS else dtype) if isinstance(x, RowValue) else x for x in found]


def _alike(reader: Reader, tensors: Sequence[Node]) -> list[RowValue]:
    values = [reader.rows(each) for each in tensors]
    layouts = {(len(value.shape), reader.axis(each)) for value, each in zip(values, tensors, strict=True)}
    require(len(layouts) == 1, "the tensors that it joins have their tokens in different dimensions")
    return values


def _picked(value: RowValue, dim: int, index: int) -> RowValue:
    return value.slice(dim, index, index + 1 or None).reshape(value.shape[:dim] + value.shape[dim + 1 :])


def _numbers(*values: object) -> list[Any]:
    require(all(x is None or isinstance(x, int | float) for x in values), "a number is not a constant")
    return list(values)


def _rounded(number: float, dtype: Any) -> float:
    """torch compares in the tensor's dtype, so a number must be one that it holds."""
    digits = {"bfloat16": 8, "float16": 11}.get(dtype_name(dtype))
    is_held = not digits or not math.isfinite(number) or (math.frexp(number)[0] * 2**digits).is_integer()
    require(is_held, f"{dtype} cannot hold {number}")
    return number


def _tanh(x: RowValue) -> RowValue:
    """For x >= 0. Near zero the quotient would lose its digits, and the series takes over."""
    decay = (x * -2).map("exp")
    series = x - x * x * x * (x * x * (-2 / 15) + 1 / 3)
    return x.map("lt", 0.1).map("where", series, x.builder.map("sub", 1, decay) / (decay + 1))
