"""Where each Ascend kernel may be used, as data.

"docs" are op-plugin's pages under docs/zh/custom_APIs/torch_npu, "tests" are its test/test_custom_ops, and
"ops-nn" is CANN's own source and pages, all of August 2026. Paths that start with vllm_ascend are in
vllm-ascend 0.35.0rc1.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ascend_compile.fx.sizes import evaluate, same_size, static
from ascend_compile.ops import Args
from ascend_compile.ops.kernel import Declined, Site, require

A2, A3, P310, A950 = CHIPS = ("A2", "A3", "310P", "950")
HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
PREFILL_TOKENS = 512
"""Batches above this count as prefill. It is vllm-ascend's largest default capture size."""
GATHERED_ROWS = 1024
"""With fewer rows on each rank, vllm-ascend does not fuse an all-gather with its matmul."""

Measure = Callable[[Args, Site], Any]


@dataclass(frozen=True)
class Limit:
    what: str
    measure: Measure
    """None where the value is not known at compile time."""
    must_be: str
    allows: Callable[[Any], bool]
    chips: Collection[str] = CHIPS


@dataclass(frozen=True)
class Spec:
    source: str
    chips: Collection[str]
    dtypes: Collection[torch.dtype]
    limits: Sequence[Limit] = ()
    same_dtype: Sequence[str] = ("residual", "weight", "bias")
    confirmed: bool = True
    batch_invariant: bool = True

    def check(self, chip: str, args: Args, site: Site) -> None:
        require(chip in self.chips, f"it is for {', '.join(self.chips)}, and this chip is {chip}")
        x = next(args[name] for name in ("x", "q", "qkv") if name in args)
        dtypes = [dtype for dtype in self.dtypes if chip != P310 or dtype != torch.bfloat16]
        require(x.dtype in dtypes, f"the dtype is {x.dtype}, and must be {' or '.join(map(str, dtypes))}")
        require(0 not in map(static, x.shape), "the input is empty")
        for name in self.same_dtype:
            if args.get(name) is not None:
                require(args[name].dtype == x.dtype, f"{name} is {args[name].dtype}, and must be {x.dtype}")
        for limit in self.limits:
            if chip in limit.chips and (
                (value := limit.measure(args, site)) is None or not limit.allows(value)
            ):
                shown = "not known at compile time" if value is None else value
                raise Declined(f"{limit.what} is {shown}, and must be {limit.must_be}")


def at_most(what: str, measure: Measure, most: int) -> Limit:
    return Limit(what, measure, f"at most {most}", lambda value: value <= most)


def at_least(what: str, measure: Measure, least: int, chips: Collection[str] = CHIPS) -> Limit:
    return Limit(what, measure, f"at least {least}", lambda value: value >= least, chips)


def multiple_of(what: str, measure: Measure, step: int, chips: Collection[str] = CHIPS) -> Limit:
    return Limit(what, measure, f"a multiple of {step}", lambda value: value % step == 0, chips)


def one_of(what: str, measure: Measure, *values: Any) -> Limit:
    return Limit(what, measure, " or ".join(map(str, values)), lambda value: value in values)


def _width(name: str) -> Measure:
    return lambda args, site: static(args[name].shape[-1])


def _half_row_bytes(args: Args, site: Site) -> int | None:
    return static(args["x"].shape[-1] * args["x"].dtype.itemsize // 2)


def _presence(name: str, wanted: str) -> Limit:
    return one_of(f"the {name}", lambda args, site: "absent" if args.get(name) is None else "present", wanted)


def _largest(size: Any, site: Site) -> int | None:
    return evaluate(size, site.tokens[1]) if site.tokens else static(size)


def _most_rows(args: Args, site: Site) -> int | None:
    return _largest(math.prod(args["x"].shape[:-1]), site)


def _fewest_rows(args: Args, site: Site) -> int | None:
    rows = math.prod(args["x"].shape[:-1])
    return evaluate(rows, site.tokens[0]) if site.tokens else static(rows)


def rope_layout(x: torch.Tensor, cos: torch.Tensor) -> list[int] | None:
    """The order of x's dimensions that puts heads, over which the angles repeat, next to last."""
    if x.ndim not in (3, 4) or cos.ndim > x.ndim:
        return None
    sizes = [1] * (x.ndim - cos.ndim) + list(cos.shape)
    for heads in x.ndim - 2, x.ndim - 3:
        others = [dim for dim in range(x.ndim - 1) if dim != heads]
        if static(sizes[heads]) == 1 and same_size(sizes[others[-1]], x.shape[others[-1]]):
            return [*others, heads, x.ndim - 1]
    return None


def _rope_shapes(args: Args, site: Site) -> str:
    x, cos, sin = args["x"], args["cos"], args["sin"]
    order = rope_layout(x, cos)
    return (
        "by token"
        if order and order == rope_layout(x, sin)
        else f"{list(cos.shape)} for x of {list(x.shape)}"
    )


def _rope_batch_and_heads(args: Args, site: Site) -> int | None:
    x = args["x"].permute(rope_layout(args["x"], args["cos"]))
    sizes: list[Any] = [_largest(x.shape[-2], site), _largest(x.shape[0], site) if x.ndim == 4 else 1]
    return None if None in sizes else math.prod(sizes) if args["interleaved"] else max(sizes)


def _interleaved_batches(args: Args, site: Site) -> int | None:
    per_batch = args["interleaved"] and args["cos"].ndim == 4 and args["x"].ndim == 4
    return static(args["cos"].shape[0]) if per_batch else 1


def _aligned(what: str, measure: Measure) -> Limit:
    """The docs ask for a multiple of 32 in fp16 and bf16, and of 16 in fp32."""
    return multiple_of(
        f"{what} in bytes", lambda a, s: (n := measure(a, s)) and n * a["q"].dtype.itemsize, 64
    )


def _sizes(args: Args) -> tuple[int, int, int]:
    return args["q_size"], (args["qkv"].shape[-1] - args["q_size"]) // 2, args["table"].shape[-1]


def _qkv_buffer_bytes(args: Args, site: Site) -> int:
    q, kv, rope = _sizes(args)
    return 6 * (q + 2 * kv) + 4 * q + 2 * kv + 2 * rope


def _folded(*names: str) -> Limit:
    def measure(args: Args, site: Site) -> str:
        return "a weight" if set(names) <= set(site.weights) else "converted at every step"

    return one_of("the scale", measure, "a weight")


def _static_dtypes(args: Args, site: Site) -> str:
    native = args["x"].dtype == args["scale"].dtype == args["zero"].dtype == torch.bfloat16
    return "usable" if native or {"scale", "zero"} <= set(site.weights) else "converted at every step"


def _per_column(columns: Callable[[int], int]) -> Limit:
    def measure(args: Args, site: Site) -> str:
        shapes = {tuple(map(static, args[name].shape)) for name in ("scale", "reciprocal", "zero")}
        return "per column" if shapes == {(columns(args["x"].shape[-1]),)} else f"of shape {shapes.pop()}"

    return one_of("the scale", measure, "per column")


_DIMENSIONS = one_of("the number of dimensions", lambda args, site: args["x"].ndim, *range(2, 9))
# The offset is added to the weight in the weight's own dtype.
_OFFSET = one_of("the number added to the weight", lambda args, site: args.get("offset", 0), 0, 1)
_NORM = (_presence("weight", "present"), _DIMENSIONS, _OFFSET)
_NO_BIAS = _presence("bias", "absent")
_JOINED = one_of(
    "the source of gate and up",
    lambda args, site: "one tensor" if args["up"] is None else "two tensors, which would need a copy",
    "one tensor",
)
_HEAD_SIZE: Measure = lambda args, site: args["head_size"]  # noqa: E731
_QK = (
    _OFFSET,
    one_of("the RoPE style", lambda args, site: "interleaved" if args["interleaved"] else "half", "half"),
    one_of("the number of position rows", lambda args, site: args["positions"].ndim, 1),
)
_QK_DTYPES = ("q_weight", "k_weight", "v_weight", "q_bias", "k_bias", "table")
_VECTOR_BUFFER = 87040
_QK_NORM = (
    *_QK,
    one_of("the head size", _HEAD_SIZE, 128),
)
_SCATTERED = (
    _NO_BIAS,
    at_least("the matmul's inner size", _width("x"), 256),
    at_most("the matmul's inner size", _width("x"), 65534),
    # The docs allow more on the A3, but not in the mode that we ask for: see vllm_ascend/ops/agmm.py.
    one_of("the number of ranks", lambda args, site: args["ranks"], 2, 4, 8),
)

SPECS = {
    "npu_rms_norm": Spec(
        "docs; vllm_ascend/ops/layernorm.py calls it on every chip",
        CHIPS,
        FLOATS,
        [*_NORM, one_of("the result's dtype", lambda args, site: args["dtype"] or "x's", "x's")],
    ),
    # vllm_ascend/batch_invariant.py splits the add from the norm, since this family is not batch-invariant.
    "npu_add_rms_norm": Spec("docs", CHIPS, FLOATS, _NORM, batch_invariant=False),
    "npu_add_rms_norm_bias": Spec(
        "vllm_ascend/ops/layernorm.py", (A2, A3), FLOATS, _NORM, batch_invariant=False
    ),
    "npu_add_rms_norm_cast": Spec(
        "ops-nn",
        (A2, A3, A950),
        HALF,
        [*_NORM, _NO_BIAS],
        batch_invariant=False,
    ),
    "npu_add_layer_norm": Spec(
        "ops-nn",
        (A2, A3, A950),
        FLOATS,
        [*_NORM, _presence("bias", "present")],
        batch_invariant=False,
    ),
    "npu_add_rms_norm_quant": Spec(
        "docs; for the 950, vllm_ascend/compilation/passes/norm_quant_fusion_pass.py",
        CHIPS,
        HALF,
        [
            *_NORM,
            _per_column(lambda columns: columns),
            one_of("the scale", _static_dtypes, "usable"),
            at_least("the last dimension", _width("x"), 32, (P310,)),
        ],
        batch_invariant=False,
    ),
    "npu_add_rms_norm_dynamic_quant": Spec(
        "docs; for the 950, vllm_ascend/compilation/passes/norm_quant_fusion_pass.py",
        (A2, A3, A950),
        HALF,
        _NORM,
        batch_invariant=False,
    ),
    "npu_add_rms_norm_dynamic_mx_quant": Spec(
        "vllm_ascend/compilation/passes/norm_quant_fusion_pass.py",
        (A950,),
        HALF,
        _NORM,
        batch_invariant=False,
    ),
    "npu_rms_norm_dynamic_mx_quant": Spec(
        "vllm_ascend/compilation/passes/norm_quant_fusion_pass.py", (A950,), HALF, _NORM
    ),
    "npu_swiglu": Spec(
        "docs; for the 310P, ops-nn's tiling and vllm_ascend/_310p/ops/activation.py",
        CHIPS,
        FLOATS,
        [_JOINED, multiple_of("half a row in bytes", _half_row_bytes, 64, (P310,))],
    ),
    "npu_swiglu_quant": Spec(
        "docs; tests for the offset",
        (A2, A3, A950),
        FLOATS,
        [
            _JOINED,
            _DIMENSIONS,
            at_most("the last dimension", _width("x"), 8192),
            _per_column(lambda columns: columns // 2),
            _folded("reciprocal", "zero"),
        ],
    ),
    # The docs state these sizes for the grouped form only. We keep to them for the plain form too.
    # vllm-ascend puts its own build of this kernel ahead of CANN's, and never calls it in our form.
    "npu_dequant_swiglu_quant": Spec(
        "docs; tests for the scale's direction; ops-nn for the 950",
        (A2, A3, A950),
        HALF,
        [
            _JOINED,
            at_most("the last dimension", _width("x"), 2 * 10496),
            multiple_of("the last dimension", _width("x"), 128),
        ],
        confirmed=False,
    ),
    "npu_gelu_mul": Spec(
        "docs; ops-nn, which leaves out the 310P",
        (A2, A3, A950),
        FLOATS,
        [
            _JOINED,
            _DIMENSIONS,
            at_most("the last dimension", _width("x"), 1024),
            multiple_of("half a row in bytes", _half_row_bytes, 32),
            at_most("the number of rows", _most_rows, 200_000),
        ],
    ),
    "npu_geglu": Spec("ops-nn", (A2, A3, A950), FLOATS, [_JOINED]),
    "npu_rotary_mul": Spec(
        "docs; vllm-ascend calls it on the 950 too",
        (A2, A3, A950),
        FLOATS,
        [
            one_of("the layout of cos and sin", _rope_shapes, "by token"),
            at_most("the head size", _width("x"), 895),
            at_most("the count of batches or heads", _rope_batch_and_heads, 999),
            one_of("the batch size of interleaved angles", _interleaved_batches, 1),
        ],
        same_dtype=("cos", "sin"),
    ),
    "npu_mrope": Spec(
        "docs; CANN's ops-transformer for the 950 and for the width",
        (A2, A3, A950),
        FLOATS,
        [
            # The tiling of November 2025 divides by zero beyond this, which no self-check would survive.
            at_most("the width of q", lambda args, site: static(math.prod(args["q"].shape[1:])), 42 * 128),
            _aligned("the head size", _HEAD_SIZE),
            _aligned("the rotary size", _width("table")),
            one_of(
                "the list of sections",
                lambda args, site: list(args["sections"] or ()),
                *([], [16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16]),
            ),
            one_of(
                "the number of position rows",
                lambda args, site: args["positions"].ndim - bool(args["sections"]),
                1,
            ),
        ],
        same_dtype=("k", "table"),
    ),
    "qkv_rmsnorm_rope": Spec(
        "vllm_ascend/ops/triton/linearnorm/split_qkv_rmsnorm_rope.py, device/device_op.py, its fusion pass",
        (A2, A3),
        (torch.bfloat16,),
        _QK_NORM,
        _QK_DTYPES,
    ),
    "qkv_rmsnorm_rope_simt": Spec(
        "vllm_ascend/ops/triton/linearnorm/split_qkv_rmsnorm_rope_simt.py and device/device_op.py",
        (A950,),
        (torch.bfloat16,),
        _QK_NORM,
        _QK_DTYPES,
    ),
    "qkv_rmsnorm_rope_vnorm": Spec(
        "vllm_ascend/ops/triton/linearnorm/split_qkv_rmsnorm_rope_vnorm.py and its fusion pass",
        (A2, A3),
        (torch.bfloat16,),
        [
            *_QK,
            one_of("the head's unrotated part", lambda args, site: args["head_size"] - _sizes(args)[2], 0),
            at_most("one token's vector buffer", _qkv_buffer_bytes, _VECTOR_BUFFER),
        ],
        _QK_DTYPES,
    ),
    "add": Spec("torch.add with alpha", CHIPS, FLOATS),
    "npu_mm_all_reduce_base": Spec(
        "docs, which advise it for prefill only",
        (A2,),
        HALF,
        [_NO_BIAS, at_least("the smallest batch of this compile range", _fewest_rows, PREFILL_TOKENS + 1)],
        batch_invariant=False,
    ),
    "npu_mm_reduce_scatter_base": Spec(
        "docs; for the 950, vllm_ascend/device/device_op.py",
        (A2, A3, A950),
        HALF,
        _SCATTERED,
        batch_invariant=False,
    ),
    "npu_all_gather_base_mm": Spec(
        "docs; vllm_ascend/models/minimax_m3 for the rows",
        (A2, A3),
        HALF,
        [
            *_SCATTERED,
            at_least("a rank's share of this compile range's smallest batch", _fewest_rows, GATHERED_ROWS),
        ],
        batch_invariant=False,
    ),
}
