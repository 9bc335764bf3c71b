"""Shows a capture the launches that bypass torch on Ascend: those of Triton and of `fla_npu`."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ascend_compile.devices.ascend.launches import hidden_copies
from ascend_compile.graph_capture.watch import active_watch, unwatched


def watched_triton_launch(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if (watch := active_watch()) and not warmup:
            watch.note_launch(kernel.fn.__name__, args, kwargs)
        return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    return run


def watched_fla_launch(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if watch := active_watch():
            named = inspect.signature(original).bind(*args, **kwargs).arguments
            copies = unwatched(lambda: hidden_copies(original.__name__, named))
            watch.note_launch(original.__name__, args, kwargs, 1 + copies)
        return original(*args, **kwargs)

    return launch


def fla_imports() -> list[str]:
    """Each name under which vllm-ascend's loaded modules hold a kernel of `fla_npu`, as a patch's target."""
    library = sys.modules.get("fla_npu.ops.ascendc")
    kernels = (
        {name: value for name, value in vars(library).items() if inspect.isfunction(value)} if library else {}
    )
    return [
        f"{module}:{name}"
        for module in list(sys.modules)
        if module.startswith("vllm_ascend.")
        for name, kernel in kernels.items()
        if vars(sys.modules[module]).get(name) is kernel
    ]
