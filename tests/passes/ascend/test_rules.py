"""Each Ascend fusion, from the ops that vllm-ascend's layers call. The self-check runs too."""

import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.report import Refusal
from tests.support.compiling import assert_same, rms, rotate_half, rotate_pairs

npu, vllm = torch.ops.npu, torch.ops.vllm
WIDTH = 128
OPTED_IN = {"enable": "matmul_all_reduce"}


@pytest.fixture
def ascend(ascend, use_references):
    use_references()
    return ascend


def half(*shape):
    return torch.randn(shape).bfloat16()


def norm_args(tokens=5, width=WIDTH):
    return half(tokens, width), half(tokens, width), half(width), half(width)


def add_norm(x, residual, weight, bias=None):
    y, _, total = torch.ops._C_ascend.npu_add_rms_norm_bias(x, residual, weight, bias, 2e-6)
    return y, total


def quantiser(scheme, width=WIDTH):
    """Quantises and dequantises, so that a step's difference in rounding stays small."""
    scale, reciprocal, zero = (
        torch.full((width,), 1 / 32).bfloat16(),
        torch.full((width,), 32.0).bfloat16(),
        half(width).round(),
    )

    def quantise(x):
        if scheme == "static":
            return ((vllm.quantize(x, scale, reciprocal, zero) - zero) / 128 + 2).bfloat16()
        if scheme == "dynamic":
            values, scales = npu.npu_dynamic_quant(x, dst_type=torch.int8)
            return (values * scales[..., None] / 8 + 2).bfloat16()
        values, exponents = npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
        scales = 2.0 ** (exponents.flatten(-2).float() - 127)
        return (values.float() * scales.repeat_interleave(32, -1) / 16 + 2).bfloat16()

    return quantise


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("scheme", "chip", "kernel"),
    [
        ("static", "A2", "npu::npu_add_rms_norm_quant"),
        ("dynamic", "A3", "npu::npu_add_rms_norm_dynamic_quant"),
        ("mx", "950", "npu::npu_add_rms_norm_dynamic_mx_quant"),
    ],
)
def test_norm_quant(ascend, scheme, chip, kernel, bias, tokens):
    quantise = quantiser(scheme)

    def layer(x, residual, weight, beta):
        y, total = add_norm(x, residual, weight, beta if bias else None)
        return quantise(y), total

    assert ascend(layer, *norm_args(tokens), chip=chip).kernels == [kernel]


def test_mx_needs_no_residual(ascend):
    quantise = quantiser("mx")
    outcome = ascend(
        lambda x, w: quantise(npu.npu_rms_norm(x, w)[0]), half(3, WIDTH), half(WIDTH), chip="950"
    )
    assert outcome.kernels == ["npu::npu_rms_norm_dynamic_mx_quant"]


def test_a_flattening_view_between_the_norm_and_its_quantisation(ascend):
    quantise = quantiser("dynamic")
    outcome = ascend(
        lambda x, r, w: quantise(rms(x + r, w).view(-1, WIDTH)),
        half(2, 3, WIDTH),
        half(2, 3, WIDTH),
        half(WIDTH),
    )
    assert outcome.fused == {"norm_quant": 1}


def test_a_second_consumer_of_the_norm_is_named(ascend):
    quantise = quantiser("dynamic")

    def layer(x, residual, weight, _):
        y, _ = add_norm(x, residual, weight)
        return quantise(y), y.sin()

    assert "also read by aten::sin at test_rules.py" in ascend(layer, *norm_args()).why("norm_quant")


def test_two_rules_that_want_one_norm(ascend):
    quantise = quantiser("dynamic")

    def layer(x, residual, weight, _):
        y, _ = add_norm(x, residual, weight)
        return quantise(y), y.float().tanh().bfloat16()

    outcome = ascend(layer, *norm_args())
    assert outcome.kernels == ["npu::npu_add_rms_norm_cast"] and "also read by aten::to" in outcome.why(
        "norm_quant"
    )


@pytest.mark.parametrize(
    ("chip", "kernel"),
    [("A2", "npu::npu_gemma_rms_norm"), ("A3", "npu::npu_gemma_rms_norm"), ("950", "npu::npu_rms_norm")],
)
def test_gemmas_norm_adds_its_one_in_the_kernel_where_the_chip_has_that(ascend, chip, kernel):
    outcome = ascend(
        lambda x, w: npu.npu_rms_norm(x[:, :WIDTH], 1.0 + w)[0], half(5, 2 * WIDTH), half(WIDTH), chip=chip
    )
    assert outcome.kernels == [kernel]


@pytest.mark.parametrize(
    ("divides", "dtype", "scale_dtype", "zero_dtype", "why"),
    [
        (True, torch.float16, torch.float32, torch.int32, ""),
        (False, torch.bfloat16, torch.bfloat16, torch.bfloat16, ""),
        (False, torch.bfloat16, torch.bfloat16, None, ""),
        (True, torch.bfloat16, torch.float32, None, "the scale is torch.float32, with no zero points"),
        (False, torch.float16, torch.float16, torch.float16, "with torch.float16 zero points"),
    ],
)
def test_npu_quantize_is_fused_unless_its_scales_would_be_rounded(
    ascend, divides, dtype, scale_dtype, zero_dtype, why
):
    def layer(x, residual, weight, scale):
        values = npu.npu_quantize(add_norm(x, residual, weight)[0], scale, zero, torch.qint8, -1, divides)
        return (values / 128 + 2).bfloat16()

    zero = zero_dtype and (3 * half(WIDTH)).to(zero_dtype)
    scale = torch.full((WIDTH,), 1 / 32 if divides else 32).to(scale_dtype)
    outcome = ascend(layer, *(x.to(dtype) for x in norm_args()[:3]), scale)
    assert outcome.fused["norm_quant"] == (not why) and why in outcome.why("norm_quant")


def test_a_kernel_without_smoothing_does_not_take_a_smoothed_quantiser(ascend):
    def layer(x, smooth):
        return npu.npu_dynamic_quant(npu.npu_swiglu(x), smooth_scales=smooth)

    outcome = ascend(layer, half(3, 2 * WIDTH), half(WIDTH))
    assert "no kernel for swiglu_quant with smoothed scales" in outcome.why("swiglu_quant")


def test_gemmas_one_plus_weight_is_folded(ascend):
    def layer(x, residual, weight, _):
        return npu.npu_add_rms_norm(x, residual, 1.0 + weight)[::2]

    assert ascend(layer, *norm_args(), dump_dir=ascend.folder).kernels == ["npu::npu_add_rms_norm"]
    assert "aten.add" not in (ascend.folder / "piece_0_3_lowered.py").read_text()


def gated(activation):
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def rope(rotate):
    return lambda x, cos, sin: x * cos + rotate(x) * sin


def partial_rope(x, cos, sin):
    return torch.cat((rope(rotate_half)(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]), -1)


def lookup(positions, q, k, table, head_size=128, neox=True):
    return vllm.npu_rotary_embedding(positions, q, k, table, head_size, table.shape[-1], neox)


def layer_norm(x, residual, weight, bias):
    return F.layer_norm(x + residual, (WIDTH,), weight, bias)


def angles(*shape):
    return half(*shape).sin()


def rope_args():
    return half(2, 4, 5, 32), angles(2, 1, 5, 32), angles(2, 1, 5, 32)


def lookup_args(rows=(5,), rotary=128):
    return torch.randint(16, rows), half(5, 256), half(5, 128), angles(16, rotary)


@pytest.mark.parametrize(
    ("kernel", "function", "make_args"),
    [
        ("npu::npu_rms_norm", rms, lambda: (half(1, 5, WIDTH), half(WIDTH))),
        ("npu::npu_add_rms_norm", lambda x, r, w, _: rms(x + r, w), norm_args),
        ("npu::npu_add_layer_norm", layer_norm, norm_args),
        ("npu::npu_swiglu", gated(F.silu), lambda: [half(5, 96)]),
        ("npu::npu_gelu_mul", gated(F.gelu), lambda: [half(5, 1024)]),
        ("npu::npu_geglu", gated(lambda x: F.gelu(x, approximate="tanh")), lambda: [half(5, 2048)]),
        ("aten::add", lambda x, y, *_: x * 2.5 + y, norm_args),
        ("npu::npu_rotary_mul", rope(rotate_half), rope_args),
        ("npu::npu_rotary_mul", partial_rope, rope_args),
        ("npu::npu_rotary_mul", rope(rotate_pairs), lambda: [x[:1] for x in rope_args()]),
        ("npu::npu_mrope", lookup, lookup_args),
        ("npu::npu_mrope", lambda *args: lookup(*args, neox=False), lambda: lookup_args(rotary=64)),
        (
            "npu::npu_mrope",
            lambda *args: npu.npu_mrope(*args, 128, mrope_section=[16, 24, 24]),
            lambda: lookup_args((3, 5)),
        ),
    ],
)
def test_one_kernel(ascend, kernel, function, make_args):
    assert ascend(function, *make_args()).kernels == [kernel]


@pytest.mark.parametrize(
    ("scheme", "width", "kernel", "limit"),
    [
        ("static", 4096, "npu::npu_swiglu_quant", ""),
        ("dynamic", 4096, "npu::npu_dequant_swiglu_quant", ""),
        (
            "static",
            25600,
            "npu::npu_swiglu",
            "the last dimension is 51200, and must be at most 8192 elements",
        ),
        (
            "dynamic",
            96,
            "npu::npu_swiglu",
            "the last dimension is 192, and must be a multiple of 128 elements",
        ),
    ],
)
def test_swiglu_quant(ascend, scheme, width, kernel, limit):
    quantise = quantiser(scheme, width)
    outcome = ascend(lambda x: quantise(npu.npu_swiglu(x)), half(3, 2 * width))
    assert outcome.kernels == [kernel] and outcome.why("swiglu_quant").partition(": ")[2] == limit


def clamped(x, gate_limit=1.5, keeps=False):
    doubled = x * 2
    gate, up = doubled.chunk(2, -1)
    gate.clamp_(max=gate_limit)
    up.clamp_(min=-1.5, max=1.5)
    return npu.npu_swiglu(doubled), *[doubled][: int(keeps)]


def test_clamps_in_place_join_their_swiglu(ascend):
    assert ascend(clamped, half(3, 256)).kernels == ["npu::npu_clipped_swiglu"]
    assert "different limits" in ascend(lambda x: clamped(x, 1.0), half(3, 256)).why("clamped_swiglu")
    assert not ascend(lambda x: clamped(x, keeps=True), half(3, 256)).fused["clamped_swiglu"]


def test_a_buffer_made_like_a_result_does_not_count_as_its_reader(ascend):
    quantise = quantiser("static")

    def layer(x, residual, weight, _):
        y, total = add_norm(x, residual, weight)
        return y.new_zeros(3, 2), quantise(y), total

    assert ascend(layer, *norm_args()).fused["norm_quant"] == 1


def attention_front(heads=4, kv_heads=2, head=128, eps=(1e-6, 1e-6), v_norm=False, neox=True):
    def layer(qkv, positions, table, q_weight, k_weight):
        def norm(x, weight, eps):
            return npu.npu_rms_norm(x.view(len(x), -1, head), weight, eps)[0].view(x.shape)

        q, k, v = qkv.split([heads * head, kv_heads * head, kv_heads * head], -1)
        rotated = lookup(positions, norm(q, q_weight, eps[0]), norm(k, k_weight, eps[1]), table, head, neox)
        return *rotated, norm(v, q_weight, eps[0]) if v_norm else v.view(-1, kv_heads, head)

    return (
        layer,
        half(5, (heads + 2 * kv_heads) * head),
        torch.randint(16, (5,)),
        angles(16, head),
        half(head),
        half(head),
    )


@pytest.mark.parametrize(
    ("model", "chip", "kernel"),
    [
        ({}, "A2", "qkv_rmsnorm_rope"),
        ({"heads": 6, "kv_heads": 3, "eps": (3e-4, 3e-4)}, "A3", "qkv_rmsnorm_rope"),
        ({"heads": 96, "kv_heads": 8}, "A2", "qkv_rmsnorm_rope"),
        ({}, "950", "qkv_rmsnorm_rope_simt"),
        ({"head": 256, "v_norm": True}, "A2", "qkv_rmsnorm_rope_vnorm"),
    ],
)
def test_qk_norm_rope(ascend, model, chip, kernel):
    assert ascend(*attention_front(**model), chip=chip).kernels == [f"vllm::{kernel}"]


@pytest.mark.parametrize(
    ("model", "chip", "reason"),
    [
        ({"head": 64}, "A2", "the head size is 64, and must be 128"),
        ({"neox": False}, "A2", "the RoPE style is interleaved"),
        ({"eps": (1e-6, 1e-5)}, "A2", "the norms differ in epsilon"),
        ({}, "310P", "this chip is 310P"),
    ],
)
def test_qk_norm_rope_declines(ascend, model, chip, reason):
    assert reason in ascend(*attention_front(**model), chip=chip).why("qk_norm_rope")


@pytest.mark.parametrize("use", ["written", "read by its strides"])
def test_qk_norm_rope_leaves_v_a_view_where_a_copy_would_show(ascend, use):
    front, *args = attention_front()

    def layer(qkv, *rest):
        q, k, v = front(qkv, *rest)
        return q, k, v.mul_(2) if use == "written" else v.as_strided((5, 8), (1024, 1)).sin()

    assert ascend(layer, *args).kernels == ["vllm::qkv_rmsnorm_rope"]


def all_reduce(x, weight):
    return vllm.all_reduce(vllm.unquantized_gemm(x, weight), "tp")


def reduce_scatter(x, weight):
    return vllm.reduce_scatter(F.pad(vllm.unquantized_gemm(x, weight), (0, 0, 0, -len(x) % 2)), 0, 2, "tp")


def all_gather(x, weight):
    return vllm.unquantized_gemm(vllm.all_gather(x, 0, 2, "tp"), weight)


@pytest.mark.parametrize(
    ("function", "tokens", "kernel"),
    [
        (all_reduce, 513, "npu::npu_mm_all_reduce_base"),
        (reduce_scatter, 5, "npu::npu_mm_reduce_scatter_base"),
        (all_gather, 1024, "npu::npu_all_gather_base_mm"),
    ],
)
def test_a_matmul_with_its_collective(ascend, function, tokens, kernel):
    assert ascend(function, half(tokens, 256), half(16, 256), **OPTED_IN).kernels == [kernel]


@pytest.mark.parametrize(
    ("rule", "function", "shapes", "how", "reason"),
    [
        (
            "matmul_all_reduce",
            all_reduce,
            [(512, 256), (16, 256)],
            {},
            "is 512, and must be at least 513 tokens",
        ),
        (
            "matmul_all_reduce",
            all_reduce,
            [(513, 256), (16, 256)],
            {"chip": "A3"},
            "it is for A2, and this chip is A3",
        ),
        (
            "matmul_all_reduce",
            all_reduce,
            [(513, 256), (16, 256)],
            {"batch_invariant": True},
            "VLLM_BATCH_INVARIANT",
        ),
        (
            "all_gather_matmul",
            all_gather,
            [(4, 128), (16, 128)],
            {},
            "inner size is 128, and must be at least 256",
        ),
        (
            "rms_norm",
            rms,
            [(4, 32), (32,)],
            {"chip": "310P"},
            "the dtype is torch.bfloat16, and must be torch.float16",
        ),
        (
            "add_rms_norm",
            lambda x, w: rms(x + x, w),
            [(4, 32), (32,)],
            {"batch_invariant": True},
            "VLLM_BATCH_INVARIANT",
        ),
        (
            "swiglu",
            lambda x, y: F.silu(x) * y,
            [(4, 32), (4, 32)],
            {},
            "two tensors, which would need a copy",
        ),
        ("all_gather_matmul", all_gather, [(512, 256), (16, 256)], {}, "is 512, and must be at least 1024"),
        (
            "matmul_reduce_scatter",
            lambda x, w: vllm.reduce_scatter(vllm.unquantized_gemm(x, w), 0, 16, "tp"),
            [(32, 256), (16, 256)],
            {"chip": "A3"},
            "ranks is 16, and must be 2 or 4 or 8",
        ),
        (
            "matmul_reduce_scatter",
            reduce_scatter,
            [(4, 256), (16, 256)],
            {"ruled_out": {ops.matmul_reduce_scatter: Refusal("MegaMoe")}},
            "MegaMoe",
        ),
        (
            "rms_norm",
            lambda x, w: rms(x.float(), w.float() + 1e5).bfloat16(),
            [(4, 32), (32,)],
            {},
            "the number added to the weight is 100000.0",
        ),
        (
            "rope",
            lambda q, k, table: lookup(torch.arange(5), q, k, table),
            [(5, 43 * 128), (5, 128), (16, 128)],
            {},
            "is 5504, and must be at most 5376",
        ),
    ],
)
def test_outside_a_limit(ascend, rule, function, shapes, how, reason):
    outcome = ascend(function, *(half(*shape) for shape in shapes), **how, **OPTED_IN)
    assert reason in outcome.why(rule) and rule not in outcome.fused


def test_an_unconfirmed_kernel_needs_the_self_check(ascend):
    quantise = quantiser("dynamic")
    outcome = ascend(lambda x: quantise(npu.npu_swiglu(x)), half(3, 2 * WIDTH), self_check=False)
    assert "npu::npu_dequant_swiglu_quant is unconfirmed" in outcome.why("swiglu_quant")


@pytest.mark.parametrize(
    ("activation", "width", "rule", "reason"),
    [
        (F.silu, 96, "swiglu", "is 96, and must be a multiple of 64"),
        (F.gelu, 128, "geglu", "this chip is 310P"),
    ],
)
def test_the_310p(ascend, activation, width, rule, reason):
    assert reason in ascend(gated(activation), torch.randn(4, width).half(), chip="310P").why(rule)


@pytest.mark.parametrize("self_check", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda positions, q, k, table: npu.npu_mrope(
            positions[:, :5].contiguous(), q[:, :256], k, table, 128, mrope_section=[16, 24, 24]
        ),
        lambda positions, q, k, table: lookup(positions[0, :5].int(), q[:, :256], k, table),
        lambda positions, q, k, table: lookup(positions[0, ::2], q[:, ::2], k, table),
    ],
    ids=["strided multimodal positions", "int32 positions", "strided columns"],
)
def test_rope_gets_the_layouts_that_cann_reads(ascend, call, self_check):
    args = torch.randint(16, (3, 10)), half(5, 512), half(5, 128), angles(16, 128)
    assert ascend(call, *args, self_check=self_check).kernels == ["npu::npu_mrope"]


def test_matmul_all_reduce_is_opt_in(ascend):
    assert not ascend(all_reduce, half(513, 256), half(16, 256)).fused


def test_rows_that_are_padded_for_the_ranks_at_any_batch_size(ascend):
    def layer(x, weight):
        y = reduce_scatter(x, weight)
        return rms(y + y.sin(), weight[0, :16])

    x, weight = half(5, 256), half(16, 256)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = ascend.compile(layer, tokens=(1, 64))
    for rows in x, half(8, 256):
        assert_same(compiled(rows, weight), layer(rows, weight))
    assert ascend.outcome.fused == {"matmul_reduce_scatter": 1, "add_rms_norm": 1}


@pytest.mark.parametrize(("inner", "why"), [(128, ""), (96, "must be a multiple of 128")])
def test_a_batch_matmul_takes_in_its_transposes(ascend, inner, why):
    def by_head(x, weight):
        return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1).unsqueeze(2).contiguous()

    outcome = ascend(by_head, half(5, 4, inner), half(4, inner, 256), level=2)
    assert outcome.fused["batch_matmul"] == (not why) and why in outcome.why("batch_matmul")


def turned(x, weight):
    return torch.bmm(x, weight).transpose(0, 1)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x, w: turned(x, w).flatten(1), ""),
        (lambda x, w: turned(x, w)[..., :64].sin().sum(-1), ""),
        (lambda x, w: torch.matmul(x, w).permute(1, 0, 2).sum(-1), ""),
        (lambda x, w: turned(x, w).transpose(0, 1).view(-1).sin(), "transposed in memory, for aten::view"),
        (lambda x, w: turned(x, w).sin().transpose(0, 1).view(-1), "transposed in memory, for aten::view"),
        (turned, "transposed in memory, for the graph's output"),
    ],
)
def test_a_transposed_product_becomes_contiguous_only_if_no_reader_minds(ascend, function, why):
    outcome = ascend(function, half(4, 5, 128), half(4, 128, 128), level=1)
    assert outcome.kernels == ([] if why else ["npu::npu_transpose_batchmatmul"])
    assert why in outcome.why("batch_matmul")


def test_heads_that_are_too_many_for_the_kernel_to_transpose(ascend):
    def layer(x, weight):
        return turned(x.transpose(0, 1), weight).contiguous()

    assert ascend(layer, half(2, 4, 16384), half(4, 16384, 128)).fused == {"batch_matmul": 1}
