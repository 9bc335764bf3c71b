"""One Ascend chip, and the kernels that it has in this process."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload

from ascend_compile.devices.ascend.generator import BUFFER_BYTES, TritonGenerator
from ascend_compile.devices.base import NO_SUCH_KERNEL, Device
from ascend_compile.graph_capture.graph import GraphPool
from ascend_compile.ops import Args, Op, Results
from ascend_compile.ops.kernel import Declined, Kernel, Site, require
from ascend_compile.report import Refusal
from ascend_compile.vendor import matmuls, table
from ascend_compile.vendor.limits import A2, A3, A950, P310

_CHIPS_BY_SOC = {
    "ascend910b": A2,
    "ascend910_93": A3,
    "ascend910c": A3,
    "ascend310p": P310,
    "ascend950": A950,
}
# From vllm-ascend's release notes, for HDK 25.5.1 and CANN 8.5 or later. They give no figure for A2.
_GRAPH_LIMITS = {A3: 32 * 1024, A950: 64 * 1024}
_NZ = 29
_LIBRARIES = "op_api/lib/*opapi*.so", "lib64/libopapi*.so"
_INSTALL = "Install vllm-ascend with its custom ops and triton-ascend."
# A batch matmul that a rule takes costs a copy too, in the kernel that reads its transposed result.
_SEVERAL_LAUNCHES = ("aten::rms_norm", "aten::bmm", "aten::matmul")


class AscendDevice(Device):
    """The Ascend device: torch_npu's fused kernels, and aclgraph."""

    _driver: str | None = None

    def __init__(
        self,
        chip: str,
        torch_device: torch.device,
        groups: Mapping[str, tuple[str, int]] | None = None,
        batch_invariant: bool = False,
        is_preview: bool = False,
        ruled_out: Mapping[Op, Refusal] | None = None,
        weights: Callable[[], Iterable[torch.Tensor]] = tuple,
        extra_kernels: Collection[Kernel] = (),
        expert_ranks: int = 1,
    ) -> None:
        """`groups` has the communicator's name and the size of each process group that may be fused with.
        `ruled_out` has the ops that this deployment must not fuse, and why. `weights` gives the model's.

        A preview has the chip's limits and none of its code. What it compiles can be read, but not run.
        """
        self.chip, self.name, self.torch_device = chip, f"Ascend {chip}", torch_device
        self.graph_limit, self.expert_ranks = _GRAPH_LIMITS.get(chip), expert_ranks
        self.batch_invariant, self._is_preview = batch_invariant, is_preview
        self._ruled_out, self._weights = ruled_out or {}, weights
        self._extended = {kernel.op for kernel in extra_kernels if kernel.device == "ascend"}
        self.has_stopwatch = torch_device.type == "npu"
        if chip in BUFFER_BYTES and torch_device.type == "npu" and not is_preview:
            self.generator = TritonGenerator(chip, torch_device)
        self._groups = {
            name: matmuls.Communicator(*group, self._collective_mode())
            for name, group in (groups or {}).items()
        }
        self.kernels = [
            self._bound(kernel) for kernel in (*extra_kernels, *table.KERNELS) if kernel.device == "ascend"
        ]

    @classmethod
    def detect(cls, torch_device: torch.device, **how: Any) -> "AscendDevice":
        import torch_npu

        soc = torch_npu.npu.get_device_name(torch_device)
        chips = [chip for prefix, chip in _CHIPS_BY_SOC.items() if soc.lower().startswith(prefix)]
        device = cls(chips[0] if chips else soc, torch_device, **how)
        device._driver = f"CANN {torch_npu.npu.utils.get_cann_version()} on {soc}"
        return device

    def factors(self) -> Mapping[str, object]:
        return {
            "device": self.name,
            "torch_npu": version("torch_npu"),
            "Triton": self.generator and self.generator.version,
            "CANN or the chip": self._driver,
            "the libraries of kernels": _kernel_libraries(),
            "the fusions that are ruled out": sorted(map(str, self._ruled_out)),
            "VLLM_BATCH_INVARIANT": self.batch_invariant,
            "process groups": repr(self._groups),
            "the ranks that share the experts": self.expert_ranks,
            **{f"availability of {kernel.name}": _is_registered(kernel.name) for kernel in self.kernels},
        }

    def new_pool(self) -> GraphPool:
        from ascend_compile.devices.ascend.graph import AclGraphPool

        return AclGraphPool(self.torch_device)

    def forbid(self, storage: int, message: str) -> None:
        import torch_npu

        torch_npu._C._set_storage_data_ptr_access_error_msg(storage, message)

    def synchronize(self) -> None:
        torch.get_device_module(self.torch_device).synchronize(self.torch_device)

    def prefetch(self, weight: torch.Tensor, nbytes: int) -> None:
        torch.ops.npu.npu_prefetch(weight, None, nbytes)

    def like_the_model(self, weight: object) -> object:
        if not (isinstance(weight, torch.Tensor) and weight.ndim > 1 and weight.device.type == "npu"):
            return weight
        import torch_npu

        alike = (
            w
            for w in self._weights()
            if (w.shape, w.dtype, w.device) == (weight.shape, weight.dtype, weight.device)
        )
        is_tiled = weight.is_contiguous() and any(torch_npu.get_npu_format(w) == _NZ for w in alike)
        return torch_npu.npu_format_cast(weight, _NZ) if is_tiled else weight

    def is_best_kernel(self, op: Op, target: OpOverload) -> bool:
        known = table.OPS.get(name := target._schema.name)
        is_several = (
            target.namespace == "vllm_ir" or name in _SEVERAL_LAUNCHES or (known and known.launches > 1)
        )
        return not is_several and op not in self._extended

    def candidates(self, op: Op, args: Args) -> list[Kernel]:
        """A remark need not list the kernels for other chips, if this one has its own."""
        kernels = super().candidates(op, args)
        return [kernel for kernel in kernels if self.chip in (kernel.chips or [self.chip])] or kernels

    def require_usable(self, kernel: Kernel, args: Args, site: Site) -> None:
        require(
            self.chip in (kernel.chips or [self.chip]),
            f"it is for {', '.join(kernel.chips)}, and this chip is {self.chip}",
            NO_SUCH_KERNEL,
        )
        super().require_usable(kernel, args, dataclasses.replace(site, chip=self.chip))
        require(self._is_preview or _is_registered(kernel.name), "it is not installed", _INSTALL)
        if kernel.op in self._ruled_out:
            raise Declined(*self._ruled_out[kernel.op])
        if "group" in args:
            # On A2, all of a model's fused collectives must share one communicator.
            require(args["group"] in self._groups, f"group {args['group']} is not the tensor-parallel one")
            ranks = self._groups[args["group"]].ranks
            require(
                ranks in (2, 4, 8) or "ranks" in args,
                f"there are {ranks} ranks, and must be 2, 4 or 8",
                matmuls.FEWER_RANKS,
            )

    def _collective_mode(self) -> str:
        """The mode of fused collectives, as vllm_ascend/device/device_op.py chooses it."""
        if self.chip != A950:
            return "aiv"
        return "ccu" if os.environ.get("HCCL_OP_EXPANSION_MODE") == "CCU_SCHED" else "ai_cpu"

    def _bound(self, kernel: Kernel) -> Kernel:
        """The kernel as this process runs it: a group's name becomes its communicator."""

        def run(**args: Any) -> Results:
            return kernel.run(**{key: self._groups[x] if key == "group" else x for key, x in args.items()})

        return dataclasses.replace(kernel, run=run, installed=not self._is_preview)


def _kernel_libraries() -> list[str]:
    """A kernel may be rebuilt or patched with no new version, so its library's size and date count."""
    places = (os.environ.get(name, "") for name in ("ASCEND_CUSTOM_OPP_PATH", "ASCEND_HOME_PATH"))
    folders = [Path(each) for listed in places for each in listed.split(":") if each]
    found = (path for folder in folders for pattern in _LIBRARIES for path in sorted(folder.glob(pattern)))
    return [f"{path} {path.stat().st_size} {path.stat().st_mtime}" for path in found if path.exists()]


def _is_registered(name: str) -> bool:
    namespace, is_torch_op, op = name.partition("::")
    return not is_torch_op or hasattr(getattr(torch.ops, namespace), op)
