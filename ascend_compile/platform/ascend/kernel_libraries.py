"""Shows a capture the launches that bypass torch on Ascend: those of Triton and of `fla_npu`."""

import dataclasses
import functools
import inspect
import sys
from typing import Any

from vllm.triton_utils import HAS_TRITON

from ascend_compile.frontends.capture.following.follower import Crossing, fence
from ascend_compile.frontends.capture.following.pointers import makes_pointers
from ascend_compile.graph_capture.observer import active_observer, unobserved
from ascend_compile.platform.patching import apply, patch
from ascend_compile.platform.vllm_types import Method
from ascend_compile.vendor.table import hidden_copies

_BYPASSES_TORCH = "The library's launches bypass torch, so a capture would not see what they read."


@patch("triton.runtime.jit:JITFunction.run", _BYPASSES_TORCH)
def observed_triton_launch(original: Method) -> Method:
    @functools.wraps(original)
    def run(kernel: Any, *args: object, grid: object, warmup: bool, **kwargs: object) -> object:
        with fence(kernel.fn.__name__, Crossing.KERNEL, (args, kwargs), not makes_pointers(kernel.fn)):
            if (observer := active_observer()) and not warmup:
                observer.note_launch(kernel.fn.__name__, args, kwargs)
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    return run


@patch("vllm_ascend.attention.gdn:causal_conv1d_update", _BYPASSES_TORCH)
def observed_fla_launch(original: Method) -> Method:
    @functools.wraps(original)
    def launch(*args: object, **kwargs: object) -> object:
        with fence(original.__name__, Crossing.KERNEL, (args, kwargs), is_sealed=True):
            if observer := active_observer():
                named = inspect.signature(original).bind(*args, **kwargs).arguments
                copies = unobserved(lambda: hidden_copies(original.__name__, named))
                observer.note_launch(original.__name__, args, kwargs, 1 + copies)
            return original(*args, **kwargs)

    return launch


def observe() -> None:
    """Patches Triton, and each name under which vllm-ascend has imported a kernel of `fla_npu`."""
    apply([observed_triton_launch] if HAS_TRITON else [])
    apply([dataclasses.replace(observed_fla_launch, target=target) for target in _fla_imports()])


def _fla_imports() -> list[str]:
    library = sys.modules.get("fla_npu.ops.ascendc")
    kernels = (
        {name: value for name, value in vars(library).items() if inspect.isfunction(value)} if library else {}
    )
    return [target for name, kernel in kernels.items() for target in imports_of(name, kernel)]


def imports_of(name: str, function: object) -> list[str]:
    """A patch's target for each loaded module of vllm-ascend's that holds this function under this name."""
    return [
        f"{module}:{name}"
        for module in list(sys.modules)
        if module.startswith("vllm_ascend.") and vars(sys.modules[module]).get(name) is function
    ]
