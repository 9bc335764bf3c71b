"""How each of our ops calls its C kernel, and when it may."""

from collections.abc import Callable

from torch import Tensor

from ascend_compile import ops
from ascend_compile.devices.host import kernels
from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.native import FLOATS
from ascend_compile.fx.sizes import static
from ascend_compile.ops import Args, Op, Results, gate_and_up
from ascend_compile.ops.kernel import Kernel, Limit, Site, kernel, require

_NOT_A_WEIGHT = "the matrix is not a parameter whose changes torch counts, or the graph writes to it"


def _c_kernel(op: Op, alike: list[str], *limits: Limit) -> Callable[[Callable[..., Results]], Kernel]:
    """Declares a C kernel, whose arguments `alike` must have one dtype."""

    def takes_the_dtypes(args: Args, site: Site) -> None:
        require(library(), "no C compiler could build it", "Install a C compiler, or point CC at one.")
        for name, value in args.items():
            if isinstance(value, Tensor) and name != "positions":
                require(value.dtype in FLOATS, f"{name} is {value.dtype}, and must be fp32, bf16 or fp16")
                require(value.ndim and 0 not in map(static, value.shape), f"{name} is a scalar or is empty")
        dtypes = {args[name].dtype for name in alike if args[name] is not None}
        require(len(dtypes) == 1, f"{' and '.join(alike)} differ in dtype")
        require(args.get("dtype") in (None, *FLOATS), f"the result is {args.get('dtype')}")

    return kernel(op, device="host", name=f"host::{op}", limits=(takes_the_dtypes, *limits))


@_c_kernel(ops.rms_norm, ["x"])
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: object) -> Results:
    return (kernels.rms_norm(x, weight, eps, offset, dtype or x.dtype),)


@_c_kernel(
    ops.add_rms_norm, ["x", "residual"], lambda args, site: require(args["bias"] is None, "it takes no bias")
)
def add_rms_norm(bias: None, **args: object) -> Results:
    return tuple(kernels.add_rms_norm(**args))


@_c_kernel(ops.swiglu, ["x", "up"])
def swiglu(x: Tensor, up: Tensor | None) -> Results:
    return (kernels.combine(*gate_and_up(x, up), "silu"),)


@_c_kernel(ops.geglu, ["x", "up"])
def geglu(x: Tensor, up: Tensor | None, approximate: str) -> Results:
    return (kernels.combine(*gate_and_up(x, up), approximate),)


@_c_kernel(ops.scale_add, ["x", "y"])
def scale_add(x: Tensor, y: Tensor, scale: float) -> Results:
    return (kernels.combine(x, y, "scale_add", scale),)


@_c_kernel(ops.rope, ["x", "cos", "sin"])
def rope(**args: object) -> Results:
    return (kernels.rope(**args),)


@_c_kernel(
    ops.rope_lookup,
    ["q", "k"],
    lambda args, site: require(args["positions"].ndim == 1, "the positions have more than one dimension"),
)
def rope_lookup(q: Tensor, k: Tensor, sections: None, **args: object) -> Results:
    return [kernels.rope_lookup(x, **args) for x in (q, k)]


@_c_kernel(ops.linear, ["x", "weight", "bias"])
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, any_rows: bool) -> Results:
    return (kernels.linear(x, weight, bias, any_rows),)


@_c_kernel(
    ops.packed_linear,
    ["x", "weight", "bias"],
    lambda args, site: require("weight" in site.weights, _NOT_A_WEIGHT),
)
def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None, any_rows: bool) -> Results:
    return (kernels.packed_linear(x, weight, kernels.pack(weight), bias, any_rows),)
