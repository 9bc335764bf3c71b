"""Norms, activations, RoPE and quantisation, as steps of a row program."""

import math
from collections.abc import Sequence

from ascend_compile.codegen.builder import RowValue
from ascend_compile.ops.kernel import require

_NO_FRACTION = 1.5 * 2**23
"""Near this number fp32 holds no fraction, so adding it rounds to the nearest integer, and ties to even."""


def rms_norm(
    x: RowValue, weight: RowValue | None, eps: float, offset: float = 0.0, bias: RowValue | None = None
) -> RowValue:
    y = x * ((x * x).mean() + eps).map("rsqrt").named("rstd")
    if weight:
        y = y * (weight + offset if offset else weight)
    return (y + bias if bias else y).named("normed")


def layer_norm(x: RowValue, weight: RowValue | None, bias: RowValue | None, eps: float) -> RowValue:
    return rms_norm((x - x.mean().named("mean")).named("centred"), weight, eps, bias=bias)


def silu(x: RowValue) -> RowValue:
    return x * x.map("sigmoid")


def gelu(x: RowValue, approximate: str) -> RowValue:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * ((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)).map("sigmoid")
    return x * 0.5 * ((x * math.sqrt(0.5)).map("erf") + 1)


def interleave(even: RowValue, odd: RowValue) -> RowValue:
    pairs = even.builder.cat([each.reshape([*each.shape, 1]) for each in (even, odd)])
    return pairs.reshape([*even.shape[:-1], -1])


def pairs_of(x: RowValue, interleaved: bool) -> list[RowValue]:
    """The first and the second column of each pair that RoPE rotates."""
    return [x.slice(-1, first, None, 2) for first in (0, 1)] if interleaved else x.halves()


def rotate(x: RowValue, cos: Sequence[RowValue], sin: Sequence[RowValue], interleaved: bool) -> RowValue:
    """`cos` and `sin` each have the factors of the first columns, and then those of the second."""
    a, b = pairs_of(x, interleaved)
    first, second = a.named("left") * cos[0] - b.named("right") * sin[0], b * cos[1] + a * sin[1]
    return interleave(first, second) if interleaved else x.builder.cat([first, second])


def rotate_heads(x: RowValue, head_size: int, angles: Sequence[RowValue], interleaved: bool) -> RowValue:
    """Rotates the leading columns of each head. `angles` are the cosines and the sines."""
    heads, (cos, sin) = x.reshape([-1, head_size]), angles
    turned = 2 * cos.width
    parts = [rotate(heads.slice(-1, 0, turned), [cos, cos], [sin, sin], interleaved)]
    parts += [heads.slice(-1, turned, None)] if turned < head_size else []
    return x.builder.cat(parts).reshape(x.shape)


def angles(rows: Sequence[RowValue], sections: Sequence[int] = (), in_turns: bool = False) -> list[RowValue]:
    """The cosines and sines in a table's row.

    Multimodal RoPE has a row for each of `sections`, which take their columns in runs, or else `in_turns`.
    """
    require(len(rows) == max(len(sections), 1), "the positions do not have one row for each section")
    chosen = rows[0].halves()
    column = rows[0].builder.arange(chosen[0].width).to("float32").named("column")
    for i, row in enumerate(rows[1:], 1):
        if in_turns:  # in floats, because the vector unit has no remainder of integers
            turn = column - ((column + 0.5) / len(rows)).map("floor") * len(rows)
            is_its = row.builder.map("where", column.map("le", len(rows) * sections[i]), turn, 0).map("eq", i)
        else:
            is_its = column.map("ge", sum(sections[:i]))
        is_its.named("in_section")
        chosen = [is_its.map("where", new, old) for new, old in zip(row.halves(), chosen, strict=True)]
    return [chosen[0].named("cos"), chosen[1].named("sin")]


def rounded(x: RowValue) -> RowValue:
    """To the nearest whole number, and ties to even. From 2**23 on, fp32 has no others."""
    size = x.map("abs")
    whole = size.map("lt", 2**23).map("where", size + 2**23 - 2**23, size)
    return x.map("lt", 0).map("where", whole.map("neg"), whole)


def to_int8(x: RowValue) -> RowValue:
    clamped = x.map("maximum", -128).map("minimum", 127).named("clamped")
    return (clamped + _NO_FRACTION - _NO_FRACTION).to("int8").named("quantised")


def quantise_by_row(x: RowValue) -> tuple[RowValue, RowValue]:
    scale = (x.map("abs").reduce("max") / 127).named("scale")
    return to_int8(x / scale.map("maximum", 1e-30).named("divisor")), scale  # a row may be all zeros
