"""The vendors' fused row-wise kernels, and our own, as steps of a row program.

Their meanings are from the sources that `vendor` names. A mistake here cannot reach a model:
the self-check runs the real kernel against what was generated from its meaning.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ascend_compile.codegen import formulas
from ascend_compile.codegen.builder import RowValue
from ascend_compile.codegen.meaning import means
from ascend_compile.codegen.program import READ, dtype_name, parse
from ascend_compile.codegen.reader import Reader
from ascend_compile.fx.nodes import op_name, val
from ascend_compile.ops.kernel import require

Values = Sequence[RowValue | None]

# Norms


def _norm(
    reader: Reader, x: RowValue, weight: Node | None, eps: float, bias: Node | None = None, offset: float = 0
) -> RowValue:
    require(weight is None or val(weight).ndim == 1, "a norm covers more than the last dimension")
    require(isinstance(eps, float), "epsilon is not a constant")
    return formulas.rms_norm(x, reader.optional(weight, "weight"), eps, offset, reader.optional(bias, "bias"))


def _sum(reader: Reader, x: Node, residual: Node) -> RowValue:
    reader.same_tokens(x, residual)
    first, second = reader.vectors(x), reader.vectors(residual, "residual")
    require(reader.axis(x) == reader.axis(residual), "a broadcast runs across tokens")
    return (first + second).to(dtype_name(val(x).dtype)).named("summed")


@means("npu::npu_rms_norm", "npu::npu_gemma_rms_norm", "_C_ascend::npu_gemma_rms_norm", topic="norm")
def rms_norm(reader: Reader, node: Node, x: Node, weight: Node, eps: float) -> Values:
    return _norm(reader, reader.vectors(x), weight, eps, offset=float("gemma" in op_name(node))), None


@means("vllm_ir::rms_norm", topic="norm")
def vllm_rms_norm(reader: Reader, node: Node, x: Node, weight: Node | None, eps: float) -> RowValue:
    return _norm(reader, reader.vectors(x), weight, eps)


@means("vllm_ir::fused_add_rms_norm", topic="add_norm")
def vllm_add_rms_norm(
    reader: Reader, node: Node, x: Node, residual: Node, weight: Node, eps: float
) -> Values:
    return _norm(reader, total := _sum(reader, x, residual), weight, eps), total


@means("npu::npu_add_rms_norm", "_C_ascend::npu_add_rms_norm_bias", topic="add_norm")
def add_rms_norm(
    reader: Reader, node: Node, x: Node, residual: Node, weight: Node, *, epsilon: float, beta: Any = None
) -> Values:
    return _norm(reader, total := _sum(reader, x, residual), weight, epsilon, beta), None, total


@means("npu::npu_add_rms_norm_cast", topic="add_norm")
def add_rms_norm_cast(
    reader: Reader, node: Node, x: Node, residual: Node, weight: Node, eps: float
) -> Values:
    normed = _norm(reader, total := _sum(reader, x, residual), weight, eps)
    return normed, normed, None, total


# Quantisation


def _static_quant(
    reader: Reader, x: RowValue, scale: Node, zero: Node | None, divides: bool = False
) -> RowValue:
    def by_column(node: Node, name: str) -> RowValue:
        require(val(node).numel() in (1, x.shape[-1]), "a scale is not by column")
        return reader.shared(node, name).reshape([-1]).to("float32")

    scaled = x.map("div" if divides else "mul", by_column(scale, "scale"))
    return formulas.to_int8(scaled + by_column(zero, "zero") if zero else scaled)


def _dynamic_quant(x: RowValue, scales: Any) -> tuple[RowValue, RowValue]:
    values, scale = formulas.quantise_by_row(x)
    return values, scale if scales.ndim == len(x.shape) else scale.reshape(scale.shape[:-1])


def _require_int8(node: Node) -> None:
    require(dtype_name(val(node)[0].dtype) == "int8", "quantisation is not to int8")


@means("vllm::quantize", topic="quant")
def quantise(reader: Reader, node: Node, x: Node, _: Node, reciprocal: Node, zero: Node) -> RowValue:
    return _static_quant(reader, reader.vectors(x), reciprocal, zero)


@means("npu::npu_dynamic_quant", topic="quant")
def dynamic_quant(reader: Reader, node: Node, x: Node, *, dst_type: Any) -> Values:
    _require_int8(node)
    return _dynamic_quant(reader.vectors(x), val(node)[1])


@means("npu::npu_add_rms_norm_quant", topic="add_norm_quant")
def add_rms_norm_quant(
    reader: Reader, node: Node, x: Node, residual: Node, weight: Node, scale: Node, zero: Any, bias: Any,
    *, epsilon: float, div_mode: bool,
) -> Values:  # fmt: skip
    normed = _norm(reader, total := _sum(reader, x, residual), weight, epsilon, bias)
    return _static_quant(reader, normed, scale, zero, div_mode), None, total


@means("npu::npu_add_rms_norm_dynamic_quant", topic="add_norm_quant")
def add_rms_norm_dynamic_quant(
    reader: Reader, node: Node, x: Node, residual: Node, weight: Node,
    *, smooth_scale1: Any, beta: Any, epsilon: float, output_mask: Any,
) -> Values:  # fmt: skip
    normed = _norm(reader, total := _sum(reader, x, residual), weight, epsilon, beta)
    if smooth_scale1:
        normed = normed * reader.shared(smooth_scale1, "smooth").to("float32")
    values, scale = _dynamic_quant(normed, val(node)[3])
    return values, None, total, scale, None


# Activations


def _gate_and_up(
    reader: Reader, x: Node, dim: int = -1, gate_is_left: bool = True
) -> tuple[RowValue, RowValue]:
    require(dim in (-1, val(x).ndim - 1), "the gate is not half of the last dimension")
    gate, up = reader.vectors(x, "gate_up").halves()[:: 1 if gate_is_left else -1]
    return gate.named("gate"), up.named("up")


@means("npu::npu_swiglu", topic="swiglu")
def swiglu(reader: Reader, node: Node, x: Node, dim: int) -> RowValue:
    gate, up = _gate_and_up(reader, x, dim)
    return (formulas.silu(gate) * up).named("gated")


@means("npu::npu_swiglu_quant", topic="swiglu_quant")
def swiglu_static_quant(
    reader: Reader,
    node: Node,
    x: Node,
    *,
    smooth_scales: Any,
    offsets: Any,
    activate_left: bool,
    quant_mode: int,
) -> Values:
    require(quant_mode == 0 and smooth_scales, "quantisation is not static")
    _require_int8(node)
    gate, up = _gate_and_up(reader, x, gate_is_left=activate_left)
    return _static_quant(reader, (formulas.silu(gate) * up).named("gated"), smooth_scales, offsets), None


@means("npu::npu_gelu_mul", topic="geglu")
def gelu_mul(reader: Reader, node: Node, x: Node, approximate: str) -> RowValue:
    gate, up = _gate_and_up(reader, x)
    return (formulas.gelu(gate, approximate) * up).named("gated")


@means("npu::npu_geglu", topic="geglu")
def geglu(reader: Reader, node: Node, x: Node, dim: int, approximate: int, activate_left: bool) -> Values:
    gate, up = _gate_and_up(reader, x, dim, activate_left)
    return (formulas.gelu(gate, "tanh" if approximate else "none") * up).named("gated"), None


@means("vllm::muls_add", topic="scale_add", is_triton=True)
def scale_add(reader: Reader, node: Node, x: Node, y: Node, scale: float) -> RowValue:
    first, second = reader.broadcast(node, [x, y])
    return first * scale + second


# RoPE


@means("npu::npu_rotary_mul", topic="rope")
def rotary_mul(reader: Reader, node: Node, x: Node, cos: Node, sin: Node, mode: str) -> RowValue:
    require(mode in ("half", "interleave"), f"RoPE's mode is {mode}")
    value, *factors = reader.broadcast(node, [x, cos, sin])
    reader.dim(x, -1)
    interleaved = mode == "interleave"
    return formulas.rotate(value, *_pairs_of_angles(factors, interleaved), interleaved)


@means("npu::npu_interleave_rope", topic="rope")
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


def _rotate_q_and_k(
    reader: Reader, positions: Node, q: Node, k: Node, table: Node, head_size: int, interleaved: bool,
    sections: Sequence[int] = (),
) -> Values:  # fmt: skip
    angles = formulas.angles(_table_rows(reader, positions, table, q, k), sections)
    values = reader.rows(q, "q", axis=0), reader.rows(k, "k", axis=0)
    return [formulas.rotate_heads(x, head_size, angles, interleaved) for x in values]


@means("npu::npu_mrope", topic="rope")
def mrope(
    reader: Reader, node: Node, positions: Node, q: Node, k: Node, table: Node, head_size: int,
    sections: Any, mode: str | None,
) -> Values:  # fmt: skip
    interleaved = mode not in (None, "half")
    return _rotate_q_and_k(
        reader, positions, q, k, table, head_size, interleaved, sections if any(sections or ()) else ()
    )


@means("vllm::npu_rotary_embedding", topic="rope", launches=3, is_triton=True)  # it copies q and k first
def rotary_embedding(
    reader: Reader, node: Node, positions: Node, q: Node, k: Node, table: Node, head_size: int,
    rotary_size: int, is_neox: bool,
) -> Values:  # fmt: skip
    require(rotary_size == val(table).shape[-1], "RoPE uses only part of its table")
    return _rotate_q_and_k(reader, positions, q, k, table, head_size, not is_neox)


@means("vllm_ir::rotary_embedding", topic="rope", launches=3, is_triton=True)  # it calls the op above
def vllm_rotary_embedding(
    reader: Reader, node: Node, positions: Node, q: Node, k: Node, head_size: int, table: Node, is_neox: bool
) -> Values:
    return _rotate_q_and_k(reader, positions, q, k, table, head_size, not is_neox)


def _norm_and_rotate(
    reader: Reader, name: str, x: RowValue, head_size: int, angles: Sequence[RowValue], weight: Node,
    bias: Any, eps: float, offset: float = 0,
) -> RowValue:  # fmt: skip
    heads = x.reshape([-1, head_size]).named(name)
    scaling = reader.shared(weight, f"{name}_weight"), eps, offset, reader.optional(bias, f"{name}_bias")
    return formulas.rotate_heads(formulas.rms_norm(heads, *scaling), head_size, angles, False).reshape(
        [1, -1]
    )


@means(
    *(f"vllm::qkv_rmsnorm_rope{kind}" for kind in ("", "_simt", "_vnorm")), topic="norm_rope", is_triton=True
)
def qk_norm_rope(
    reader: Reader, node: Node, qkv: Node, table: Node, positions: Node, q_weight: Node, k_weight: Node,
    q_size: int, kv_size: int, head_size: int, eps: float, q_bias: Any, k_bias: Any,
) -> Values:  # fmt: skip
    angles = formulas.angles(_table_rows(reader, positions, table, qkv))
    q, k, v = reader.rows(qkv, "qkv", axis=0).split(q_size, kv_size, kv_size)
    if op_name(node).endswith("vnorm"):
        v = formulas.rms_norm(v.reshape([-1, head_size]), None, eps).reshape(v.shape)
    return (
        _norm_and_rotate(reader, "q", q, head_size, angles, q_weight, q_bias, eps),
        _norm_and_rotate(reader, "k", k, head_size, angles, k_weight, k_bias, eps),
        v.named("v"),
    )


@means("vllm::triton_split_qkv_rmsnorm_mrope", topic="norm_mrope", is_triton=True)
def qk_norm_mrope(
    reader: Reader, node: Node, qkv: Node, q_weight: Node, k_weight: Node, cos_sin: Node, heads: int,
    kv_heads: int, head_size: int, eps: float, sections: Any, in_turns: bool, rotary_size: int | None,
    q_bias: Any, k_bias: Any, has_gate: bool, *, weight_offset: float = 0,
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


@means("npu::npu_scatter_pa_kv_cache", topic="cache")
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


@means("npu::npu_kv_rmsnorm_rope_cache", topic="norm_rope_cache")
def write_latent_cache(
    reader: Reader, node: Node, kv: Node, weight: Node, cos: Node, sin: Node, slots: Node, rope_cache: Node,
    latent_cache: Node, *, epsilon: float, cache_mode: str,
) -> Values:  # fmt: skip
    """Source: docs. Without `is_output_kv`, only the caches hold its results."""
    require(cache_mode in ("PA", "PA_BNSD"), f"the cache's format is {cache_mode}")
    require(val(slots).ndim == 1, "a token has several slots")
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


@means("ascend_compile::rows", is_triton=True)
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
