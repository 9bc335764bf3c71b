"""The kernels behind torch's arithmetic, reductions and fills. torch's CPU kernels are their references."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.standin.cann import memory
from ascend_compile.standin.cann.kernel import computes, kernel

Function = Callable[..., Any]


def _with_in_place_form(names: str, others: str, function: Function) -> None:
    """`function` takes `x`, and then the parameters in `others` by position."""
    keys = [parameter.split()[-1] for parameter in others.split(",") if parameter]

    def plain(x: Any, y: Any = None, z: Any = None) -> Any:
        return function(x, *(y, z)[: len(keys)])

    def in_place(x: Tensor, y: Any = None, z: Any = None) -> None:
        x.copy_(plain(x, y, z))

    rest = f", {others}" if others else ""
    kernel(f"{names}(x{rest}, out result)", plain)
    kernel(" ".join(f"Inplace{name}" for name in names.split()) + f"(inout x{rest})", in_place)


_UNARY = "Abs Ceil Cos Erf Exp Floor Log Log1p Log2 Neg Reciprocal Relu Round Rsqrt Sigmoid"
for _name in _UNARY.split():
    _with_in_place_form(_name, "", getattr(torch, _name.lower()))
for _name in ["Sign", "Sin", "Sqrt", "Tanh", "IsFinite", "IsInf", "IsPosInf", "IsNegInf"]:
    _with_in_place_form(_name, "", getattr(torch, _name.lower()))
for _name in ["Eq", "Ne", "Lt", "Le", "Gt", "Ge"]:
    _with_in_place_form(f"{_name}Scalar {_name}Tensor", "y", getattr(torch, _name.lower()))
for _name in "And", "Or", "Xor":
    _with_in_place_form(
        f"Bitwise{_name}Scalar Bitwise{_name}Tensor", "y", getattr(torch, f"bitwise_{_name.lower()}")
    )
    _with_in_place_form(f"Logical{_name}", "y", getattr(torch, f"logical_{_name.lower()}"))
_FORMS: list[tuple[str, str, Function]] = [
    ("Silu", "", F.silu),
    ("Gelu", "", F.gelu),
    ("LogicalNot", "", torch.logical_not),
    ("BitwiseNot", "", torch.bitwise_not),
    ("Mul Muls", "y", torch.mul),
    ("Div Divs", "y", torch.div),
    ("FloorDivide FloorDivides", "y", torch.floor_divide),
    ("RemainderTensorScalar RemainderTensorTensor", "y", torch.remainder),
    ("PowTensorScalar PowScalarTensor PowTensorTensor", "y", torch.pow),
    ("Maximum ClampMin ClampMinTensor", "y", torch.clamp_min),
    ("Minimum ClampMax ClampMaxTensor", "y", torch.clamp_max),
    ("GeluV2", "int y", lambda x, tanh: F.gelu(x, approximate="tanh" if tanh else "none")),
    ("RightShift", "y", torch.bitwise_right_shift),
    ("LeftShift LeftShifts", "y", torch.bitwise_left_shift),
    ("Softplus", "y, z", F.softplus),
    ("Softmax", "int y", torch.softmax),
    ("LogSoftmax", "int y", torch.log_softmax),
    ("Triu", "int y", torch.triu),
    ("Tril", "int y", torch.tril),
    ("Cast", "dtype y", Tensor.to),
    ("Add Adds AddV3", "y, z", lambda x, y, alpha: torch.add(x, y, alpha=alpha)),
    ("Sub Subs", "y, z", lambda x, y, alpha: torch.sub(x, y, alpha=alpha)),
    ("Rsub Rsubs", "y, z", lambda x, y, alpha: torch.rsub(x, y, alpha=alpha)),
    ("Clamp ClampTensor", "y, z", torch.clamp),
    ("SWhere", "y, z", torch.where),
    ("MaskedFillScalar MaskedFillTensor", "y, z", torch.masked_fill),
    (
        "DivMod DivMods",
        "y, int32 z",
        lambda x, y, mode: x.div(y, rounding_mode=(None, "trunc", "floor")[mode]),
    ),
    ("Cumsum", "int y, dtype z", lambda x, dim, dtype: x.cumsum(dim, dtype=dtype)),
]
for _form in _FORMS:
    _with_in_place_form(*_form)

kernel(
    "IsClose(x, y, double rtol, double atol, bool equal_nan, out result)",
    lambda x, y, rtol, atol, equal_nan: torch.isclose(x, y, rtol, atol, equal_nan),
)
kernel(
    "NanToNum(x, float nan, float high, float low, out result)",
    lambda x, nan, high, low: torch.nan_to_num(x, nan, high, low),
)
kernel("Equal(x, y, out result)", lambda x, y: torch.tensor(torch.equal(x, y)))
kernel(
    "ForeachAddListV2(xs, ys, alpha, out results)",
    lambda xs, ys, alpha: [torch.add(x, y, alpha=alpha) for x, y in zip(xs, ys, strict=True)],
)

# Reductions

kernel("Max(x, out result)", lambda x: x.max())
kernel("Min(x, out result)", lambda x: x.min())


def _reduce(name: str, function: Function, dtype: str = "") -> None:
    def reference(x: Tensor, dims: list[int], keep: bool, dtype: torch.dtype | None = None) -> Any:
        return function(x, dims or list(range(x.ndim)), keep, **({"dtype": dtype} if dtype else {}))

    kernel(f"{name}(x, dims, bool keep, {dtype}out result)", reference)


def _choose(name: str, function: Function) -> None:
    kernel(
        f"Arg{name}(x, int dim, bool keep, out index)", lambda x, dim, keep: function(x, dim, keep).indices
    )
    kernel(
        f"{name}Dim(x, int dim, bool keep, out value, out index)", lambda x, dim, keep: function(x, dim, keep)
    )


for _name in "Any", "All", "Amax", "Amin":
    _reduce(_name, getattr(torch, _name.lower()))
_reduce("ReduceSum", torch.sum, "dtype dtype, ")
_reduce("Mean", torch.mean, "dtype dtype, ")
_choose("Max", torch.max)
_choose("Min", torch.min)


@computes("Norm(x, order, dims, bool keep, out result)")
@computes("LinalgVectorNorm(x, order, dims, bool keep, dtype dtype, out result)")
def _norm(x: Tensor, order: float, dims: list[int], keep: bool, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(x, order, dims or None, keep, dtype=dtype)


# Fills

kernel("InplaceOne(out x)", lambda x: x.fill_(1))
kernel("InplaceFillScalar InplaceFillTensor(out x, value)", lambda x, value: x.fill_(value))
kernel("InplaceCopy(out to, source)", lambda to, source: to.copy_(source.clone()))
kernel(
    "Arange(start, end, step, out result)",
    lambda start, end, step: torch.arange(start, end, step, dtype=torch.float64),
)


kernel(
    "Linspace(start, end, int steps, out result)",
    lambda start, end, steps: torch.linspace(start, end, steps, dtype=torch.float64),
)


@computes("InplaceZero(out x)")
def _zero(x: Tensor) -> None:
    if x.is_contiguous():
        memory.zero(x.data_ptr(), x.nbytes)
    else:
        x.zero_()


def _generator(seed: int, offset: int) -> torch.Generator:
    return torch.Generator().manual_seed(hash((seed, offset)) % 2**63)


@computes("InplaceUniform(out x, double low, double high, int seed, int offset)")
def _uniform(x: Tensor, low: float, high: float, seed: int, offset: int) -> None:
    x.uniform_(low, high, generator=_generator(seed, offset))


@computes("InplaceNormal(out x, float mean, float deviation, int seed, int offset)")
def _normal(x: Tensor, mean: float, deviation: float, seed: int, offset: int) -> None:
    x.normal_(mean, deviation, generator=_generator(seed, offset))


@computes("InplaceRandom(out x, int low, int high, int seed, int offset)")
def _random(x: Tensor, low: int, high: int, seed: int, offset: int) -> None:
    x.random_(low, high, generator=_generator(seed, offset))
