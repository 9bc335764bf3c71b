"""Our ops as steps of a row program, and the few vendor ops that have a meaning but no op of ours.

A mistake here cannot reach a model: the self-check runs the real kernel against what was generated.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.codegen import formulas
from ascend_compile.codegen.builder import RowValue
from ascend_compile.codegen.meaning import Values, computes, means
from ascend_compile.codegen.program import READ, dtype_name, parse
from ascend_compile.codegen.reader import Reader
from ascend_compile.fx.nodes import val
from ascend_compile.ops.kernel import require
from ascend_compile.vendor import activations, norms, opaque, rotary

# Norms


def _norm(
    reader: Reader, x: RowValue, weight: Node | None, eps: float, bias: Node | None = None, offset: float = 0
) -> RowValue:
    return formulas.rms_norm(x, reader.optional(weight, "weight"), eps, offset, reader.optional(bias, "bias"))


@computes(ops.rms_norm, "norm")
def rms_norm(reader: Reader, x: Node, weight: Node | None, eps: float, offset: float, dtype: None) -> Values:
    return [_norm(reader, reader.vectors(x), weight, eps, offset=offset)]


@means(*norms.L2_NORM.names, topic="l2_norm")
def l2_norm(reader: Reader, node: Node, x: Node, eps: float) -> RowValue:
    row = reader.vectors(x)
    return (row * ((row * row).reduce("sum") + eps).map("rsqrt")).named("normed")


def _add_and_norm(
    reader: Reader, x: Node, residual: Node, weight: Node, eps: float, offset: float, bias: Node | None
) -> tuple[RowValue, RowValue]:
    reader.same_tokens(x, residual)
    first, second = reader.vectors(x), reader.vectors(residual, "residual")
    require(reader.axis(x) == reader.axis(residual), "a broadcast runs across tokens")
    total = (first + second).to(dtype_name(val(x).dtype)).named("summed")
    return _norm(reader, total, weight, eps, bias, offset), total


add_rms_norm = computes(ops.add_rms_norm, "add_norm")(_add_and_norm)


@computes(ops.add_rms_norm_cast, "add_norm")
def add_rms_norm_cast(
    reader: Reader, x: Node, residual: Node, weight: Node, eps: float, offset: float, bias: None
) -> Values:
    normed, total = _add_and_norm(reader, x, residual, weight, eps, offset, bias)
    return normed, total, normed


# Quantisation


def _quantised(
    reader: Reader, x: RowValue, scheme: str, scale: Node | None, reciprocal: Node | None, zero: Node | None,
    scale_alg: int,
) -> Values:  # fmt: skip
    def by_column(node: Node, name: str) -> RowValue:
        require(val(node).numel() in (1, x.shape[-1]), "a scale is not by column")
        return reader.shared(node, name).reshape([-1]).to("float32")

    require(scheme != "mx", "generated kernels have no fp8")
    if reciprocal:
        x = x * by_column(reciprocal, "scale" if scheme == "static" else "smooth")
    elif scale:
        x = x / by_column(scale, "scale")
    if scheme != "static":
        return formulas.quantise_by_row(x)
    return formulas.to_int8(x + by_column(zero, "zero") if zero else x), None


@computes(ops.quantise, "quant")
def quantise(reader: Reader, x: Node, **scheme: Any) -> Values:
    return _quantised(reader, reader.vectors(x), **scheme)


@computes(ops.norm_quant, "add_norm_quant")
def norm_quant(
    reader: Reader, x: Node, residual: Node, weight: Node, eps: float, offset: float, bias: Node | None,
    **scheme: Any,
) -> Values:  # fmt: skip
    normed, total = _add_and_norm(reader, x, residual, weight, eps, offset, bias)
    return *_quantised(reader, normed, **scheme), total


# Activations


def _gated(reader: Reader, x: Node, activation: Callable[[RowValue], RowValue]) -> RowValue:
    gate, up = reader.vectors(x, "gate_up").halves()
    return (activation(gate.named("gate")) * up.named("up")).named("gated")


@means(*activations.DELTA_GATES.names, topic="gates")
def delta_gates(
    reader: Reader, node: Node, log_rate: Node, a: Node, b: Node, bias: Node, beta: float, threshold: float
) -> Values:
    reader.same_tokens(a, b)
    x = reader.vectors(a, "a") + reader.shared(bias, "bias")
    soft = ((x * beta).map("exp") + 1).map("log") / beta
    softplus = (x * beta).map("le", threshold).map("where", soft, x).named("softplus")
    decay = (softplus * reader.shared(log_rate, "log_rate").map("exp")).map("neg").named("decay")
    strength = reader.vectors(b, "b").map("sigmoid").named("strength")
    return [each.reshape([1, *each.shape]) for each in (decay, strength)]


@computes(ops.swiglu, "swiglu")
def swiglu(reader: Reader, x: Node, up: None) -> Values:
    return [_gated(reader, x, formulas.silu)]


@computes(ops.clamped_swiglu, "swiglu")
def clamped_swiglu(reader: Reader, x: Node, limit: float, alpha: float, shift: float) -> Values:
    gate, up = (half.map("minimum", limit) for half in reader.vectors(x, "gate_up").halves())
    gate, up = gate.named("gate"), up.map("maximum", -limit).named("up")
    return [(gate * (gate * alpha).map("sigmoid") * (up + shift)).named("gated")]


@computes(ops.swiglu_quant, "swiglu_quant")
def swiglu_quant(reader: Reader, x: Node, up: None, **scheme: Any) -> Values:
    return _quantised(reader, _gated(reader, x, formulas.silu), **scheme)


@computes(ops.geglu, "geglu")
def geglu(reader: Reader, x: Node, up: None, approximate: str) -> Values:
    return [_gated(reader, x, lambda gate: formulas.gelu(gate, approximate))]


@computes(ops.scale_add, "scale_add")
def scale_add(reader: Reader, x: Node, y: Node, scale: float) -> Values:
    first, second = reader.broadcast(x, [x, y])
    return [first * scale + second]


# RoPE


@computes(ops.rope, "rope")
def rope(reader: Reader, x: Node, cos: Node, sin: Node, interleaved: bool) -> Values:
    value, *factors = reader.broadcast(x, [x, cos, sin])
    reader.dim(x, -1)
    return [formulas.rotate(value, *_pairs_of_angles(factors, interleaved), interleaved)]


@means(*rotary.INTO_HALVES.names, topic="rope")
def interleave_rope(reader: Reader, node: Node, x: Node, cos: Node, sin: Node) -> RowValue:
    value, *factors = reader.broadcast(node, [x, cos, sin])
    reader.dim(x, -1)
    return _rotate_pairs_into_halves(value, factors)


def _pairs_of_angles(factors: Sequence[RowValue], interleaved: bool) -> tuple[list[RowValue], list[RowValue]]:
    cos, sin = (
        [half.named(name) for half in formulas.pairs_of(factor, interleaved)]
        for factor, name in zip(factors, ("cos", "sin"), strict=True)
    )
    return cos, sin


def _rotate_pairs_into_halves(x: RowValue, factors: Sequence[RowValue]) -> RowValue:
    halves = x.builder.cat(formulas.pairs_of(x, interleaved=True))
    return formulas.rotate(halves, *_pairs_of_angles(factors, False), interleaved=False)


def _table_rows(reader: Reader, positions: Node, table: Node, *tensors: Node) -> list[RowValue]:
    reader.same_tokens(positions, *tensors)
    operand = reader.table(table, "cos_sin")
    return [reader.builder.lookup(operand, at) for at in reader.indices(positions, "position")]


@computes(ops.rope_lookup, "rope")
def rope_lookup(
    reader: Reader, positions: Node, q: Node, k: Node, table: Node, head_size: int, interleaved: bool,
    sections: Sequence[int] | None,
) -> Values:  # fmt: skip
    angles = formulas.angles(_table_rows(reader, positions, table, q, k), sections or ())
    values = reader.rows(q, "q", axis=0), reader.rows(k, "k", axis=0)
    return [formulas.rotate_heads(x, head_size, angles, interleaved) for x in values]


def _norm_and_rotate(
    reader: Reader, name: str, x: RowValue, head_size: int, angles: Sequence[RowValue], weight: Node,
    bias: Node | None, eps: float, offset: float = 0,
) -> RowValue:  # fmt: skip
    heads = x.reshape([-1, head_size]).named(name)
    scaling = reader.shared(weight, f"{name}_weight"), eps, offset, reader.optional(bias, f"{name}_bias")
    return formulas.rotate_heads(formulas.rms_norm(heads, *scaling), head_size, angles, False).reshape(
        [1, -1]
    )


@computes(ops.qk_norm_rope, "norm_rope")
def qk_norm_rope(
    reader: Reader, qkv: Node, table: Node, positions: Node, q_weight: Node, k_weight: Node, q_size: int,
    head_size: int, eps: float, q_bias: Node | None, k_bias: Node | None, v_norm: bool, **_: object,
) -> Values:  # fmt: skip
    """No vendor's kernel has the op's other variants."""
    angles = formulas.angles(_table_rows(reader, positions, table, qkv))
    row = reader.rows(qkv, "qkv", axis=0)
    q, k, v = row.split(q_size, *[(row.shape[-1] - q_size) // 2] * 2)
    if v_norm:
        v = formulas.rms_norm(v.reshape([-1, head_size]), None, eps).reshape(v.shape)
    return (
        _norm_and_rotate(reader, "q", q, head_size, angles, q_weight, q_bias, eps),
        _norm_and_rotate(reader, "k", k, head_size, angles, k_weight, k_bias, eps),
        v.named("v"),
    )


@means(*rotary.QK_NORM_MROPE.names, topic="norm_mrope")
def qk_norm_mrope(
    reader: Reader, node: Node, qkv: Node, q_weight: Node, k_weight: Node, cos_sin: Node, heads: int,
    kv_heads: int, head_size: int, eps: float, sections: Sequence[int], in_turns: bool,
    rotary_size: int | None, q_bias: Node | None, k_bias: Node | None, has_gate: bool,
    *, weight_offset: float = 0,
) -> Values:  # fmt: skip
    """Source: vllm_ascend/ops/triton/linearnorm/split_qkv_rmsnorm_mrope.py."""
    require(val(cos_sin).ndim == 3, "the angles have not been looked up")
    require((rotary_size or head_size) == val(cos_sin).shape[-1], "RoPE uses only part of its table")
    reader.same_tokens(qkv, cos_sin)
    planes = reader.rows(cos_sin, "cos_sin", axis=1)
    rows = [planes.slice(0, i, i + 1).reshape([-1]) for i in range(planes.shape[0])]
    angles, gate = formulas.angles(rows, sections, in_turns), None
    sizes = heads * head_size * (1 + has_gate), kv_heads * head_size, kv_heads * head_size
    q, k, v = reader.rows(qkv, "qkv", axis=0).split(*sizes)
    if has_gate:
        q, gate = q.reshape([heads, -1]).halves()
    return (
        _norm_and_rotate(reader, "q", q, head_size, angles, q_weight, q_bias, eps, weight_offset),
        _norm_and_rotate(reader, "k", k, head_size, angles, k_weight, k_bias, eps, weight_offset),
        v.named("v"),
        gate and gate.reshape([1, -1]).named("gate"),
    )


# The KV cache


@means(*opaque.WRITE_KV_CACHE.names, topic="cache")
def write_kv_cache(
    reader: Reader, node: Node, key: Node, value: Node, key_cache: Node, value_cache: Node, slots: Node,
    *, cache_mode: str | None,
) -> None:  # fmt: skip
    require(cache_mode == "Norm", f"the cache's format is {cache_mode}")
    require(val(slots).ndim == 1, "a token has several slots")
    reader.same_tokens(key, value, slots)
    (slot,) = reader.indices(slots, "slot")
    for name, new, cache in ("k", key, key_cache), ("v", value, value_cache):
        require(val(new).dtype == val(cache).dtype, "the cache has a dtype of its own")
        reader.write_cache(cache, f"{name}_cache", reader.rows(new, name, axis=0), slot)


@means(*opaque.WRITE_LATENT_CACHE.names, topic="norm_rope_cache")
def write_latent_cache(
    reader: Reader, node: Node, kv: Node, weight: Node, cos: Node, sin: Node, slots: Node, rope_cache: Node,
    latent_cache: Node, *, epsilon: float, cache_mode: str,
) -> Values:  # fmt: skip
    """Source: docs. Without `is_output_kv`, only the caches hold its results."""
    require(cache_mode in ("PA", "PA_BNSD"), f"the cache's format is {cache_mode}")
    require(val(slots).ndim == val(weight).ndim == 1, "a token has several slots, or several norms")
    require(
        val(kv).dtype == val(rope_cache).dtype == val(latent_cache).dtype, "the cache has a dtype of its own"
    )
    reader.same_tokens(kv, cos, sin, slots)
    (slot,) = reader.indices(slots, "slot")
    row, *factors = (
        reader.vectors(x, name).reshape([-1]) for x, name in ((kv, "kv"), (cos, "cos"), (sin, "sin"))
    )
    latent, pairs = row.split(val(weight).numel(), row.width - val(weight).numel())
    reader.write_cache(rope_cache, "rope_cache", _rotate_pairs_into_halves(pairs, factors), slot)
    reader.write_cache(latent_cache, "latent_cache", _norm(reader, latent, weight, epsilon), slot)
    return None, None, None, None


@means("ascend_compile::rows")
def generated(
    reader: Reader, node: Node, inputs: Sequence[Node], caches: Sequence[Node], text: str, _: int, __: int
) -> Values:
    """A kernel of an earlier compilation, which may have new neighbours here."""
    program, given = parse(text), dict[int, RowValue | int]()
    require(not caches, "it writes a cache already")
    nodes = dict(zip((i for i, x in enumerate(program.operands) if x.kind in READ), inputs, strict=True))
    reader.same_tokens(*(x for i, x in nodes.items() if program.operands[i].kind == "rows"))
    for i, x in nodes.items():
        name, kind = program.operands[i][:2]
        if kind == "rows":
            given[i] = reader.rows(x, name, reader.leading_axis(x))
        else:
            given[i] = reader.shared(x, name) if kind == "shared" else reader.table(x, name)
    values = reader.builder.replay(program, given)
    reader.topics += program.topics
    return [values[store.value].reshape([1, -1]) for store in program.stores]
