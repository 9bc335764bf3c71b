"""What each Ascend kernel that we emit or recognise computes, on the CPU.

`registered()` puts these on the kernels' real schemas, so a lowering that swaps two arguments or leaves a
default in place gets a wrong answer here too. They are written from the sources in each `basis`, and share
no code with our ops. "Docs" and "tests" are op-plugin's, as in `vendor`.

A reference takes its arguments under the schema's names, with the schema's defaults filled in. It refuses
any argument that it does not name unless that is at its default.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]

RANKS = 2
"""The collectives act as if every one of this many ranks held the same tensors."""
COMMUNICATOR = "communicator"


@dataclass(frozen=True)
class Reference:
    """What one kernel computes, and the source that says so."""

    compute: Function
    basis: str
    inferred: bool
    """Whether no source says what the kernel computes."""


REFERENCES: dict[str, Reference] = {}


def reference(*kernels: str, basis: str, inferred: bool = False) -> Callable[[Function], Function]:
    def add(compute: Function) -> Function:
        REFERENCES.update(dict.fromkeys(kernels, Reference(compute, basis, inferred)))
        return compute

    return add


@contextlib.contextmanager
def registered(replacements: dict[str, Function] | None = None) -> Iterator[None]:
    """torch_npu's and vllm-ascend's ops must be loaded."""
    with contextlib.ExitStack() as stack:
        for name, known in REFERENCES.items():
            namespace, _, short = name.partition("::")
            schema = getattr(getattr(torch.ops, namespace), short).default._schema
            library = stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
            library.impl(short, _by_schema(schema, (replacements or {}).get(name, known.compute)), "CPU")
        yield


def _by_schema(schema: Any, compute: Function) -> Function:
    wanted = inspect.signature(compute).parameters

    def kernel(*args: Any, **kwargs: Any) -> Any:
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        given = dict(zip(defaults, args, strict=False)) | kwargs
        if unknown := [
            n for n, value in given.items() if n not in wanted and repr(value) != repr(defaults[n])
        ]:
            raise NotImplementedError(f"the reference for {schema.name} does not cover {unknown}")
        return compute(**{name: value for name, value in (defaults | given).items() if name in wanted})

    return kernel


def rstd(x: Tensor, epsilon: float) -> Tensor:
    return 1 / (x.float().pow(2).mean(-1, keepdim=True) + epsilon).sqrt()


def _rms(x: Tensor, gamma: Tensor, epsilon: float, beta: Tensor | None = None) -> Tensor:
    assert gamma.dtype == x.dtype and gamma.shape == x.shape[-1:], "gamma must be one row of x's dtype"
    return x.float() * rstd(x, epsilon) * gamma.float() + (0 if beta is None else beta.float())


def _int8(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


def _by_given_scales(x: Tensor, scales: Tensor, zero_points: Tensor | None, divides: bool) -> Tensor:
    return _int8((x / scales if divides else x * scales) + (0 if zero_points is None else zero_points))


def _smoothed(x: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert scales is None or (scales.dtype, scales.shape) == (dtype, x.shape[-1:]), (
        "it takes one row like x's"
    )
    return x if scales is None else x * scales


def _per_row(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().max(-1).values / 127
    return _int8(x / scale.unsqueeze(-1)), scale


def _per_block(x: Tensor, dst_type: int, scale_alg: int) -> tuple[Tensor, Tensor]:
    assert dst_type == 24 and scale_alg == 0, "only float8_e4m3fn, with the OCP's scales"
    columns = x.shape[-1]
    blocks = F.pad(x, (0, -columns % 64)).reshape(*x.shape[:-1], -1, 32)
    exponent = torch.frexp(blocks.abs().max(-1).values).exponent - 1 - 8
    values = torch.ldexp(blocks, -exponent[..., None]).clamp(-448, 448).flatten(-2)[..., :columns]
    return values.to(torch.float8_e4m3fn), (exponent + 127).to(torch.uint8).unflatten(-1, (-1, 2))


def _glu(x: Tensor, activation: Function, activate_left: bool) -> Tensor:
    left, right = x.float().chunk(2, -1)
    return activation(left) * right if activate_left else left * activation(right)


@reference("npu::npu_transpose_batchmatmul", basis="docs")
def transpose_batchmatmul(input: Tensor, weight: Tensor, perm_x1: list[int], perm_y: list[int]) -> Any:
    assert len(weight) * weight.shape[1] < 65536 or perm_x1[0] == 0, "too large to be transposed"
    return (input.permute(perm_x1).float() @ weight.float()).to(input.dtype).permute(perm_y).contiguous()


@reference("npu::npu_rms_norm", basis="docs")
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return _rms(input, gamma, epsilon).to(input.dtype), rstd(input, epsilon)


@reference("npu::npu_gemma_rms_norm", basis="torch_npu/_op_plugin_docs.py")
def gemma_rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return (input * rstd(input, epsilon) * (1 + gamma.float())).to(input.dtype), rstd(input, epsilon)


@reference("npu::npu_add_rms_norm", basis="docs")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return add_rms_norm_bias(x1, x2, gamma, None, epsilon)


@reference("_C_ascend::npu_add_rms_norm_bias", basis="the unfused branch in vllm_ascend/ops/layernorm.py")
def add_rms_norm_bias(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Any:
    assert x1.shape == x2.shape
    return _rms(x1 + x2, gamma, epsilon, beta).to(x1.dtype), rstd(x1 + x2, epsilon), x1 + x2


@reference("npu::npu_add_rms_norm_cast", basis="the page in CANN's ops-nn")
def add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return _rms(x1 + x2, gamma, epsilon), *add_rms_norm(x1, x2, gamma, epsilon)


@reference("npu::npu_add_layer_norm", basis="the page in CANN's ops-nn")
def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, additional_output: bool
) -> Any:
    x = (x1 + x2).float()
    mean = x.mean(-1, keepdim=True)
    y = (x - mean) * rstd(x - mean, epsilon) * gamma + beta
    return y.to(x1.dtype), mean, rstd(x - mean, epsilon), x1 + x2 if additional_output else x1 * math.nan


@reference("npu::npu_add_rms_norm_quant", basis="docs")
def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Any,
    epsilon: float,
    div_mode: bool,
) -> Any:
    allowed = {torch.float16: (torch.float32, torch.int32), torch.bfloat16: (torch.bfloat16, torch.bfloat16)}
    for given, dtype in zip((scales1, zero_points1), allowed[x1.dtype], strict=True):
        assert given is None or (given.dtype, given.shape) == (dtype, gamma.shape), (
            f"it takes a row of {dtype}"
        )
    quantised = _by_given_scales(_rms(x1 + x2, gamma, epsilon, beta), scales1, zero_points1, div_mode)
    return quantised, torch.zeros_like(quantised), x1 + x2


@reference("npu::npu_add_rms_norm_dynamic_quant", basis="docs")
def add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, smooth_scale1: Any, beta: Any, epsilon: float, output_mask: Any
) -> Any:
    assert not output_mask or output_mask[0]
    y, scale = _per_row(_smoothed(_rms(x1 + x2, gamma, epsilon, beta), smooth_scale1, x1.dtype))
    return y, y.new_empty(0), x1 + x2, scale, scale.new_empty(0)


_MX = "the order of results in its test and in vllm-ascend's fusion pass; the OCP's MX format for the values"


@reference("npu::npu_add_rms_norm_dynamic_mx_quant", basis=_MX)
def add_rms_norm_mx_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Any, epsilon: float, scale_alg: int, dst_type: int
) -> Any:
    y, scale, inverse = rms_norm_mx_quant(x1 + x2, gamma, beta, epsilon, scale_alg, dst_type)
    return y, x1 + x2, scale, inverse


@reference("npu::npu_rms_norm_dynamic_mx_quant", basis=_MX)
def rms_norm_mx_quant(
    x: Tensor, gamma: Tensor, beta: Any, epsilon: float, scale_alg: int, dst_type: int
) -> Any:
    return *_per_block(_rms(x, gamma, epsilon, beta), dst_type, scale_alg), rstd(x, epsilon)


@reference("npu::npu_dynamic_mx_quant", basis=_MX)
def dynamic_mx_quant(input: Tensor, dst_type: int, scale_alg: int) -> Any:
    return _per_block(input.float(), dst_type, scale_alg)


@reference("npu::npu_dynamic_quant", basis="docs")
def dynamic_quant(input: Tensor, dst_type: int | None, smooth_scales: Tensor | None = None) -> Any:
    assert dst_type in (None, 1), "only int8"
    return _per_row(_smoothed(input.float(), smooth_scales, input.dtype))


@reference("npu::npu_quantize", basis="docs")
def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Any, dtype: int, axis: int, div_mode: bool
) -> Any:
    assert dtype in (1, 12) and axis in (-1, input.ndim - 1) and scales.ndim == 1, "only int8, by columns"
    return _by_given_scales(input.float(), scales, zero_points, div_mode)


@reference("vllm::quantize", basis="vllm_ascend/ops/register_custom_ops.py, and the docs of npu_quantize")
def quantize(
    in_tensor: Tensor, input_scale: Tensor, input_scale_reciprocal: Tensor, input_offset: Tensor
) -> Any:
    return _int8(in_tensor.float() * input_scale_reciprocal + input_offset)


@reference("npu::npu_swiglu", basis="docs")
def swiglu(input: Tensor) -> Any:
    return _glu(input, F.silu, True).to(input.dtype)


@reference("npu::npu_clipped_swiglu", basis="torch_npu/_op_plugin_docs.py")
def clipped_swiglu(x: Tensor, alpha: float, limit: float, bias: float, interleaved: bool) -> Any:
    gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return clamped_swiglu(gate, up, limit, alpha, bias).to(x.dtype)


def clamped_swiglu(
    gate: Tensor, up: Tensor, limit: float = math.inf, alpha: float = 1, bias: float = 0
) -> Tensor:
    gate, up = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + bias)


@reference("npu::npu_swiglu_quant", basis="docs; tests for the offset and for the dynamic scale's direction")
def swiglu_quant(
    x: Tensor, smooth_scales: Tensor, offsets: Tensor, activate_left: bool, quant_mode: int
) -> Any:
    assert smooth_scales.dtype == torch.float32 and smooth_scales.shape == (1, x.shape[-1] // 2)
    y = _glu(x, F.silu, activate_left) * smooth_scales
    quantised, scale = _per_row(y)
    return quantised if quant_mode else _int8(y + offsets), 1 / scale


@reference(
    "npu::npu_dequant_swiglu_quant",
    basis="docs of the grouped form; tests for the scale's direction",
    inferred=True,
)
def dequant_swiglu_quant(x: Tensor, activate_left: bool, quant_mode: int) -> Any:
    assert x.ndim == 2 and quant_mode == 1, "only dynamic quantisation of a matrix"
    return _per_row(_glu(x, F.silu, activate_left))


@reference("npu::npu_gelu_mul", basis="docs")
def gelu_mul(input: Tensor, approximate: str) -> Any:
    return _glu(input, lambda half: F.gelu(half, approximate=approximate), True).to(input.dtype)


@reference("npu::npu_geglu", basis="the page in CANN's ops-nn")
def geglu(input: Tensor, approximate: int, activate_left: bool) -> Any:
    def gelu(half: Tensor) -> Tensor:
        return F.gelu(half, approximate=("none", "tanh")[approximate])

    return _glu(input, gelu, activate_left).to(input.dtype), gelu(input.chunk(2, -1)[not activate_left])


@reference("npu::npu_rotary_mul", basis="docs")
def rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Any:
    assert input.ndim == r1.ndim == r2.ndim in (3, 4) and r1.shape[-1] == input.shape[-1]
    first, second = _pairs(input.shape[-1], rotary_mode)
    rotated = torch.empty(input.shape)
    rotated[..., first], rotated[..., second] = -input[..., second], input[..., first]
    return (input.float() * r1 + rotated * r2).to(input.dtype).contiguous()


def _pairs(width: int, rotary_mode: str) -> tuple[slice, slice]:
    half, interleave = (slice(width // 2), slice(width // 2, width)), (slice(0, width, 2), slice(1, width, 2))
    return {"half": half, "interleave": interleave}[rotary_mode]


@reference("npu::npu_mrope", basis="docs; op-plugin's C++ for the spelling of `interleave`")
def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: Any,
    rotary_mode: str,
) -> Any:
    assert query.ndim == key.ndim == 2 and query.dtype == key.dtype == cos_sin_cache.dtype
    # CANN's aclnn_rope_with_sin_cos_cache.cpp passes on raw positions, and only the row strides of q and k.
    assert positions.dtype == torch.int64 and positions.is_contiguous(), "it misreads these positions"
    assert query.stride(1) == key.stride(1) == 1, "it misreads strided columns"
    cos, sin = cos_sin_cache[positions].float().chunk(2, -1)
    if any(mrope_section or ()):
        row = torch.arange(len(mrope_section)).repeat_interleave(torch.tensor(mrope_section))
        cos, sin = (angles[row, :, torch.arange(len(row))].T for angles in (cos, sin))
    cos, sin = cos[:, None], sin[:, None]
    first, second = _pairs(cos_sin_cache.shape[-1], rotary_mode)

    def rotate(x: Tensor) -> Tensor:
        heads = x.reshape(len(x), -1, head_size).to(torch.float32, copy=True)
        a, b = heads[..., first].clone(), heads[..., second].clone()
        heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1).to(x.dtype)

    return rotate(query), rotate(key)


@reference("vllm::npu_rotary_embedding", basis="vllm_ascend/ops/rotary_embedding.py")
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    rotary_dim: int,
    is_neox_style: bool,
) -> Any:
    mode = "half" if is_neox_style else "interleave"
    flat = (x.flatten(1).contiguous() for x in (query, key))
    q, k = mrope(positions.long().contiguous(), *flat, cos_sin_cache, head_size, None, mode)
    return q.view(query.shape), k.view(key.shape)


def _split_norm_rope(normalise_v: bool) -> Function:
    def compute(
        input: Tensor,
        cos_sin_cache: Tensor,
        positions: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        q_hidden_size: int,
        kv_hidden_size: int,
        head_dim: int,
        eps: float,
        q_bias: Any,
        k_bias: Any,
    ) -> Any:
        assert input.ndim == 2 and input.is_contiguous(), "the kernel computes addresses from the sizes alone"
        assert (q_bias is None) == (k_bias is None)

        def norm(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
            return _rms(x.reshape(len(x), -1, head_dim), weight, eps, bias).flatten(1).to(x.dtype)

        q, k, v = input.split([q_hidden_size, kv_hidden_size, kv_hidden_size], -1)
        q, k = norm(q, q_weight, q_bias), norm(k, k_weight, k_bias)
        v = norm(v, torch.ones_like(k_weight), None) if normalise_v else v.clone().contiguous()
        assert positions.is_contiguous(), "the kernel takes no stride for the positions"
        return *mrope(positions.long(), q, k, cos_sin_cache, head_dim, None, "half"), v

    return compute


_TRITON = "its Triton source in vllm_ascend/ops/triton/linearnorm"
reference("vllm::qkv_rmsnorm_rope", "vllm::qkv_rmsnorm_rope_simt", basis=_TRITON)(_split_norm_rope(False))
reference("vllm::qkv_rmsnorm_rope_vnorm", basis=_TRITON)(_split_norm_rope(True))


@reference("vllm::unquantized_gemm", basis="vllm_ascend/ops/linear.py")
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return F.linear(x, weight, bias)


@reference("npu::npu_mm_all_reduce_base", basis="docs")
def mm_all_reduce(x1: Tensor, x2: Tensor, hcom: str) -> Any:
    assert hcom == COMMUNICATOR
    return x1 @ x2 * RANKS


@reference("npu::npu_mm_reduce_scatter_base", basis="docs")
def mm_reduce_scatter(input: Tensor, x2: Tensor, hcom: str, world_size: int, comm_mode: str) -> Any:
    assert comm_mode and world_size == RANKS and len(input) % RANKS == 0
    return mm_all_reduce(input, x2, hcom)[: len(input) // RANKS]


@reference("npu::npu_all_gather_base_mm", basis="docs")
def all_gather_mm(
    input: Tensor, x2: Tensor, hcom: str, world_size: int, gather_output: bool, comm_mode: str
) -> Any:
    assert hcom == COMMUNICATOR and world_size == RANKS and comm_mode and gather_output
    gathered = input.repeat(RANKS, 1)
    return gathered @ x2, gathered


@reference("vllm::all_reduce", basis="vllm/distributed/parallel_state.py")
def all_reduce(tensor: Tensor, group_name: str) -> Any:
    return tensor * RANKS


@reference("vllm::reduce_scatter", basis="vllm/distributed/parallel_state.py")
def reduce_scatter(tensor: Tensor, dim: int, world_size: int, group_name: str) -> Any:
    return (tensor * RANKS).chunk(world_size, dim)[0].contiguous()


@reference("vllm::all_gather", basis="vllm/distributed/parallel_state.py")
def all_gather(tensor: Tensor, dim: int, world_size: int, group_name: str) -> Any:
    return torch.cat([tensor] * world_size, dim)
