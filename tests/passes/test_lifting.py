"""Each spelling is recognised, each near miss says why, and both give eager's result."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.compiling import rms, rotate_half, rotate_pairs

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def unit(x, eps=1e-3):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def gelu_new(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


NORMS = {
    "llama": rms,
    "gemma": lambda x, w: (unit(x.float()) * (1.0 + w.float())).type_as(x),
    "olmo": lambda x, w: (w * unit(x.float())).to(x.dtype),
    "division": lambda x, w: x / torch.sqrt((x * x).mean(-1, keepdim=True) + 0.37) * w,
    "power": lambda x, w: x * torch.pow(x.square().mean(-1, keepdim=True) + 1e-5, -0.5) * w,
    "no weight": lambda x, w: unit(x),
    "torch": lambda x, w: F.rms_norm(x, x.shape[-1:], w, 2e-6),
}
GATES = {
    "chunk": ("swiglu", lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]),
    "slices": ("swiglu", lambda x: F.silu(x[..., :20]) * x[..., 20:]),
    "right gate": ("swiglu", lambda x: x[..., :20] * F.silu(x[..., 20:])),
    "sigmoid": ("swiglu", lambda x: x * torch.sigmoid(x) * x.cos()),
    "gelu": ("geglu", lambda x: F.gelu(x[..., :20]) * x[..., 20:]),
    "tanh gelu": ("geglu", lambda x: F.gelu(x, approximate="tanh") * x.cos()),
    "t5": ("geglu", lambda x: gelu_new(x) * x.cos()),
}


def by_pairs(x, cos, sin, interleaved):
    cos, sin = cos[..., :8], sin[..., :8]
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    parts = a * cos - b * sin, b * cos + a * sin
    return torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)


def partial(x, cos, sin):
    head, rest = x[..., :8], x[..., 8:]
    return torch.cat((head * cos[..., :8] + rotate_half(head) * sin[..., :8], rest), -1)


ROPES = {
    "half": lambda x, cos, sin: x * cos + rotate_half(x) * sin,
    "interleaved": lambda x, cos, sin: x * cos + rotate_pairs(x) * sin,
    "partial": partial,
    "pairs": lambda *args: by_pairs(*args, False),
    "interleaved pairs": lambda *args: by_pairs(*args, True),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spelling", NORMS)
def test_rms_norm(trial, spelling, dtype):
    assert trial(NORMS[spelling], torch.randn(2, 5, 40).to(dtype), torch.randn(40).to(dtype)).fused == {
        "rms_norm": 1
    }


@pytest.mark.parametrize("spelling", NORMS)
def test_add_rms_norm_keeps_the_sum_for_later(trial, spelling):
    def layer(x, residual, weight):
        total = x + residual
        return NORMS[spelling](total, weight), total, total.sin()

    x, residual, weight = (torch.randn(shape).bfloat16() for shape in [(3, 40), (3, 40), (40,)])
    assert trial(layer, x, residual, weight).fused == {"add_rms_norm": 1}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("spelling", GATES)
def test_gated_activations(trial, spelling, dtype):
    rule, function = GATES[spelling]
    assert trial(function, torch.randn(7, 40).to(dtype)).fused == {rule: 1}


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("spelling", ROPES)
def test_rope(trial, spelling, heads_first):
    args = torch.randn(2, 5, 3, 16), torch.randn(2, 5, 1, 16), torch.randn(2, 5, 1, 16)
    assert trial(ROPES[spelling], *(x.transpose(1, 2) if heads_first else x for x in args)).fused == {
        "rope": 1
    }


@pytest.mark.parametrize(
    "linear",
    [
        F.linear,
        lambda x, w, b: x @ w.T,
        lambda x, w, b: torch.addmm(b, x, w.t()),
        lambda x, w, b: x.mm(w.transpose(0, 1)),
    ],
)
def test_linear(trial, linear):
    assert trial(linear, torch.randn(5, 19), torch.randn(23, 19), torch.randn(23)).fused == {"linear": 1}


def test_scale_add(trial):
    assert trial(lambda x, y: x * 2.5 + y, torch.randn(4, 8), torch.randn(4, 8)).fused == {"scale_add": 1}


def shares_the_variance(x, y):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6), variance.exp()


def wrong_second_half(x, y):
    a, b = x.chunk(2, -1)
    cos, sin = y.chunk(2, -1)
    return torch.cat((a * cos - b * sin, a * cos + b * sin), -1)


@pytest.mark.parametrize(
    ("rule", "reason", "function"),
    [
        (
            "rms_norm",
            "not over the last dimension",
            lambda x, y: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        ),
        (
            "rms_norm",
            "does not scale the tensor",
            lambda x, y: y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        ),
        ("rms_norm", "epsilon is not a constant", lambda x, y: unit(x, y[:, :1].abs())),
        ("rms_norm", "left to torch's default", lambda x, y: F.rms_norm(x, (8,))),
        ("rms_norm", "more than the last dimension", lambda x, y: F.rms_norm(x, (8, 8), y, 1e-6)),
        ("rms_norm", "also read by aten::exp", shares_the_variance),
        ("rms_norm", "torch.float64", lambda x, y: unit(x.long().double())),
        ("add_rms_norm", "broadcasts", lambda x, y: unit(x + y[0])),
        ("swiglu", "differ in shape", lambda x, y: F.silu(x) * y[0]),
        ("rope", "does not multiply the tensor that is rotated", lambda x, y: y * y + rotate_half(x) * y),
        ("rope", "one value per column", lambda x, y: x * y[:, :1] + rotate_half(x) * y[:, 1:2]),
        ("rope", "broadcast the result", lambda x, y: (lambda r: r * y + rotate_half(r) * y)(x[:1])),
        ("rope", "not the matching rotation", wrong_second_half),
    ],
)
def test_a_near_miss_has_its_reason_and_source_line(trial, rule, reason, function):
    outcome = trial(function, torch.randn(8, 8), torch.randn(8, 8))
    assert reason in outcome.why(rule) and rule not in outcome.fused
    assert all(remark["source"].startswith("test_lifting.py:") for remark in outcome.report["remarks"])


def test_scale_add_of_one_pair_of_a_foreach(trial):
    args = torch.randn(4, 8), torch.randn(4, 8)
    assert trial(lambda x, y: torch._foreach_add([y], [x * 2.5])[0], *args).fused == {"scale_add": 1}
    assert not trial(lambda x, y: torch._foreach_add([y], [x * 2.5], alpha=2)[0], *args).fused
    assert not trial(lambda x, y: torch._foreach_add([y, x], [x * 2.5, y]), *args).fused
    assert "writes in place" in trial(lambda x, y: x.mul_(2.5) + y, *args).why("scale_add")


def mean_in_float64(x, w):
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True, dtype=torch.float64) + 1e-6)).float()


def rope_in_float64(x, w):
    wide, cos = x.double(), w.double()
    return (wide * cos + rotate_half(wide) * cos).float()


@pytest.mark.parametrize(
    ("rule", "size", "function"),
    [
        ("rms_norm", 1e20, lambda x, w: unit(x.double()).float()),
        ("rms_norm", 1e20, lambda x, w: (unit(x.double()) * w.double()).float()),
        ("rms_norm", 3e38, lambda x, w: unit(x.double() + x.double()).float()),
        ("rms_norm", 1e19, mean_in_float64),
        ("rms_norm", 1e20, lambda x, w: F.rms_norm(x.double(), (8,), w.double(), 1e-6).float()),
        ("rope", 3e38, rope_in_float64),
        ("swiglu", 1e20, lambda x, w: (F.silu(x.double()) * x.double()).log().float()),
        ("scale_add", 3e38, lambda x, w: (x.double() * 2 + (-x).double()).float()),
    ],
)
def test_arithmetic_in_float64_is_not_narrowed(trial, rule, size, function):
    """At these sizes, a step in fp32 would overflow."""
    outcome = trial(function, torch.full((4, 8), size), torch.full((8,), 2.0))
    assert "torch.float64" in outcome.why(rule) and not outcome.fused


def test_a_sum_that_stays_in_fp32_is_not_made_in_fp16(trial):
    outcome = trial(lambda x: unit(x.float() + x.float()).half(), torch.full((4, 8), 4e4).half())
    assert "fp16 may not hold it" in outcome.why("add_rms_norm") and outcome.fused == {"rms_norm": 1}
