"""The null NPU's Python side, which `tools/run npu` loads into every process.

Stock Triton is made to look like triton-ascend, with kernels that are logged and never run. Their callers
allocate the results, so shapes are real.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import triton
import triton.backends
import triton.language.extra

log = ctypes.CDLL("libnull_npu.so").null_npu_log


class AbsentPackage(ModuleType):
    """Device code that vllm-ascend imports for every model, and that none of our models launches."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def launch(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"the null NPU has no stand-in for {self.__name__}.{name}")

        return launch


def add_package(name: str, kind: type[ModuleType] = ModuleType) -> Any:
    package = sys.modules[name] = kind(name)
    package.__path__ = []
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)
    return package


def launch_triton(kernel: Any, *args: Any, warmup: bool = False, **kwargs: Any) -> None:
    if warmup:
        return
    name = getattr(kernel, "base_fn", kernel.fn).__name__
    if isinstance(kernel, triton.runtime.Autotuner):
        kernel.best_config = kernel.configs[0]
    log(f"triton:{name}".encode())
    if name == "_get_num_sampled_and_rejected_kernel":
        # The scheduler reads these counts. If no step sampled a token, no request would ever end.
        for counts, value in zip(args, (1, 0), strict=False):
            (ctypes.c_int32 * len(counts)).from_address(counts.data_ptr())[:] = [value] * len(counts)
    elif name == "_categorical_sample_kernel":
        # It chooses token 0. Whatever its memory held before could stop the scheduler.
        ctypes.memset(args[0].data_ptr(), 0, args[0].nbytes)


def stand_in_for_triton_ascend() -> None:
    properties = {
        "num_aicore": 20,
        "num_vectorcore": 40,
        "max_shared_mem": 192 * 1024,
        "multiprocessor_count": 20,
    }
    driver = SimpleNamespace(
        is_active=lambda: True,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
        get_current_target=lambda: SimpleNamespace(backend="npu", arch="Ascend910B3", warp_size=0),
        get_current_device=lambda: 0,
    )
    triton.backends.backends["ascend"] = SimpleNamespace(driver=driver, compiler=None)
    triton.runtime.driver.set_active(driver)
    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = launch_triton
    add_package("triton.language.extra.cann")
    add_package("triton.language.extra.cann.extension", AbsentPackage)


def stand_in_for_fla_npu() -> None:
    """The kernels of gated delta networks, with the shapes that vllm_ascend/attention/gdn.py reads."""

    def causal_conv1d_fn(x: Any, *args: Any, head_num: int = 0, **kwargs: Any) -> Any:
        return x.new_empty((head_num, len(x), x.shape[1] // head_num) if head_num else x.shape)

    def causal_conv1d_update(*args: Any, out: Any, **kwargs: Any) -> Any:
        return out

    def recurrent_gated_delta_rule(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return value.new_empty(value.shape)

    def chunk_gated_delta_rule_fwd(
        q: Any, k: Any, v: Any, *args: Any, initial_state: Any, layout: str, **kwargs: Any
    ) -> Any:
        by_token = v.transpose(1, 2) if layout == "BNSD" else v
        return v.new_empty(by_token.shape), initial_state.new_empty(initial_state.shape)

    for name in "fla_npu", "fla_npu.ops":
        add_package(name)
    kernels = add_package("fla_npu.ops.ascendc", AbsentPackage)
    for shapes in (
        causal_conv1d_fn,
        causal_conv1d_update,
        recurrent_gated_delta_rule,
        chunk_gated_delta_rule_fwd,
    ):
        setattr(kernels, shapes.__name__, logged(f"fla_npu:{shapes.__name__}", shapes))
    kernels._get_direct_op = None


def logged(name: str, result: Callable[..., Any]) -> Callable[..., Any]:
    def launch(*args: Any, **kwargs: Any) -> Any:
        log(name.encode())
        return result(*args, **kwargs)

    return launch


def declare_torchvision_ops() -> None:
    """PyPI's torchvision cannot load its C++ ops beside torch's CPU build, and needs these to import."""
    with contextlib.redirect_stdout(sys.stderr):  # torch_npu prints that CANN's folder is not set
        import torch

    for op in "nms", "qnms":
        torch.library.define(
            f"torchvision::{op}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )


stand_in_for_triton_ascend()
declare_torchvision_ops()
stand_in_for_fla_npu()
add_package("acl")
add_package("acl.rt", AbsentPackage).memcpy = logged("aclrtMemcpy", lambda *args: 0)
