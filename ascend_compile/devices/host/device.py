"""The host device, and how each of our ops calls its C kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.devices.base import Device
from ascend_compile.devices.host import kernels
from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.graph import HostPool
from ascend_compile.devices.host.memory import Arena
from ascend_compile.devices.host.native import FLOATS, panel_width
from ascend_compile.fx.sizes import static
from ascend_compile.graph_capture.derived import VersionStamps
from ascend_compile.graph_capture.graph import GraphPool
from ascend_compile.ops import Args, Op, Results
from ascend_compile.ops.activations import gate_and_up
from ascend_compile.ops.kernel import Kernel, Site, require

_WORTH_HUGE_PAGES = 256 << 10


class CopyOnWriteStamps(VersionStamps):
    """Sees writes through `.data` too, which leave the version counter alone.

    A lazy clone marks the weight's storage copy-on-write, and torch clears that mark before any write. The
    clone is dropped at once, so nothing is ever copied and the address stays. A marked storage cannot be
    resized.
    """

    sees_every_write = True

    def stamp(self, weight: Tensor) -> Any:
        storage: Any = weight.untyped_storage()
        if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
            if (
                not storage.resizable() or storage.is_shared()
            ):  # a file, NumPy or another process can write to it
                return None
            torch._lazy_clone(weight.detach())
            storage.ascend_compile_epoch = (
                object()
            )  # on the storage, since other compilations may watch it too
        return super().stamp(weight), getattr(storage, "ascend_compile_epoch", None)

    def untouched(self, weights: Sequence[Tensor]) -> bool:
        return all(map(torch._C._is_cow_tensor, weights))  # type: ignore[attr-defined]


class HostDevice(Device):
    name = "host"
    torch_device = torch.device("cpu")

    def __init__(self, batch_invariant: bool = False, owns_weights: bool = False) -> None:
        """`owns_weights` allows marks on the weights, which an engine's can bear and a user's cannot."""
        self.stamps = CopyOnWriteStamps() if owns_weights else VersionStamps()
        self._batch_invariant, self._packed = batch_invariant, Arena(huge_pages=True)

        def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Results:
            return (kernels.linear(x, weight, bias, batch_invariant),)

        def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Results:
            return (kernels.packed_linear(x, weight, kernels.pack(weight), bias, batch_invariant),)

        self.kernels = [
            _kernel(ops.rms_norm, _rms_norm, _dtypes("x")),
            _kernel(ops.add_rms_norm, _add_rms_norm, _add_rms_norm_limits),
            _kernel(
                ops.swiglu, lambda x, up: (kernels.gated(*gate_and_up(x, up), "silu"),), _dtypes("x", "up")
            ),
            _kernel(ops.geglu, _geglu, _dtypes("x", "up")),
            _kernel(ops.scale_add, lambda x, y, scale: (torch.add(y, x, alpha=scale),), _dtypes("x", "y")),
            _kernel(ops.rope, lambda **args: (kernels.rope(**args),), _dtypes("x", "cos", "sin")),
            _kernel(ops.rope_lookup, _rope_lookup, _rope_lookup_limits),
            _kernel(ops.linear, linear, _dtypes("x", "weight", "bias")),
            _kernel(ops.packed_linear, packed_linear, _packed_linear_limits),
        ]

    def factors(self) -> Mapping[str, Any]:
        return {
            "device": self.name,
            "availability of the C kernels": library() is not None,
            "vector width": panel_width(),
            "VLLM_BATCH_INVARIANT": self._batch_invariant,
        }

    def new_pool(self) -> GraphPool:
        return HostPool()

    def keep(self, derived: Tensor) -> Tensor:
        """A step streams through every packed weight, and in huge pages that is about 7% faster."""
        return self._packed.like(derived).copy_(derived) if derived.nbytes >= _WORTH_HUGE_PAGES else derived

    def synchronize(self) -> None:
        """Host ops are done when they return."""


def _kernel(op: Op, run: Callable[..., Results], limits: Callable[[Args, Site], None]) -> Kernel:
    return Kernel(f"host::{op}", op, run, limits)


def _dtypes(*alike: str) -> Callable[[Args, Site], None]:
    def limits(args: Args, site: Site) -> None:
        require(library(), "no C compiler could build it")
        for name, value in args.items():
            if isinstance(value, Tensor) and name != "positions":
                require(value.dtype in FLOATS, f"{name} is {value.dtype}, and must be fp32, bf16 or fp16")
                require(value.ndim and 0 not in map(static, value.shape), f"{name} is a scalar or is empty")
        dtypes = {args[name].dtype for name in alike if args[name] is not None}
        require(len(dtypes) == 1, f"{' and '.join(alike)} differ in dtype")
        require(args.get("dtype") in (None, *FLOATS), f"the result is {args.get('dtype')}")

    return limits


def _add_rms_norm_limits(args: Args, site: Site) -> None:
    _dtypes("x", "residual")(args, site)
    require(args["bias"] is None, "it takes no bias")


def _rope_lookup_limits(args: Args, site: Site) -> None:
    _dtypes("q", "k")(args, site)
    require(args["positions"].ndim == 1, "the positions have more than one dimension")


def _packed_linear_limits(args: Args, site: Site) -> None:
    _dtypes("x", "weight", "bias")(args, site)
    require(
        "weight" in site.weights,
        "we cannot see every write to the weight; for a parameter outside vLLM, see the option enable",
    )


def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype | None
) -> Results:
    return (kernels.rms_norm(x, weight, eps, offset, dtype or x.dtype),)


def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, bias: None
) -> Results:
    return tuple(kernels.add_rms_norm(x, residual, weight, eps, offset))


def _geglu(x: Tensor, up: Tensor | None, approximate: str) -> Results:
    return (kernels.gated(*gate_and_up(x, up), approximate),)


def _rope_lookup(
    positions: Tensor, q: Tensor, k: Tensor, table: Tensor, head_size: int, interleaved: bool, sections: None
) -> Results:
    return [kernels.rope_lookup(x, positions, table, head_size, interleaved) for x in (q, k)]
