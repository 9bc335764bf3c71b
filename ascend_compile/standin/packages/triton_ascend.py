"""Makes stock Triton look like triton-ascend, and launches its kernels on the stand-in device."""

import statistics
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.backends
import triton.language.extra

from ascend_compile.standin import placeholders, settings
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.cann.streams import kernel_task, start
from ascend_compile.standin.packages.modules import PartialPackage, add_package, current_stream


def install() -> None:
    def properties(device: int) -> dict[str, int]:
        sizes = {"num_aicore": 20, "multiprocessor_count": 20, "max_shared_mem": 192 * 1024}
        return {**sizes, "num_vectorcore": settings.vector_cores()}

    driver = SimpleNamespace(
        is_active=lambda: True,
        utils=SimpleNamespace(get_device_properties=properties),
        get_current_target=lambda: SimpleNamespace(backend="npu", arch="Ascend910B3", warp_size=0),
        get_current_device=lambda: 0,
    )
    triton.backends.backends["ascend"] = SimpleNamespace(driver=driver, compiler=None)
    triton.runtime.driver.set_active(driver)
    triton.runtime.JITFunction.run = torch._disable_dynamo(_launch)
    triton.runtime.Autotuner.run = _launch_first_config
    add_package("triton.language.extra.cann")
    extension = add_package("triton.language.extra.cann.extension", PartialPackage)
    for name in "extract_slice", "insert_slice", "get_element", "sort":
        setattr(extension, name, _from_the_interpreter(name))
    libdevice = add_package("triton.language.extra.cann.libdevice", PartialPackage)
    for name in "nearbyint", "isnan":
        setattr(libdevice, name, _from_the_interpreter(name))


def _from_the_interpreter(name: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        from ascend_compile.standin.packages import interpreter

        return getattr(interpreter, name)(*args, **kwargs)

    call.__triton_builtin__ = True  # type: ignore[attr-defined]  # Triton then hashes no source for it
    return call


class _Compiled:
    """What a launch or a warm-up returns. vllm-ascend launches some kernels through it again."""

    def __init__(self, kernel: Any, named: dict[str, Any]) -> None:
        self._kernel, self._named = kernel, named

    @property
    def kernel(self) -> bytes:
        """Its source stands for the machine code."""
        return str(self._kernel.src).encode()

    @property
    def src(self) -> SimpleNamespace:
        kinds = {each.name: "constexpr" if each.is_constexpr else "value" for each in self._kernel.params}
        return SimpleNamespace(signature=kinds)

    def __getitem__(self, grid: Any) -> Any:
        def launch(*args: Any) -> None:
            """The constants that it leaves out are those that were compiled in."""
            rest = self._kernel.arg_names[len(args) :]
            self._kernel[grid](*args, **{name: self._named[name] for name in rest if name in self._named})

        return launch


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    if warmup:
        return _Compiled(kernel, kwargs)
    name = kernel.fn.__name__
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    # For the clock: most tensors have a row for each token, and of any other matrix a few rows are read.
    tokens = statistics.mode([len(x) for x in given if x.ndim] or [0])
    tensors = [Descriptor.of(x).operand(is_table=x.ndim > 1 and len(x) != tokens) for x in given]
    if settings.computes():
        from ascend_compile.standin.packages import (
            interpreter,  # only now, since it changes triton.language for good
        )

        task = kernel_task(f"triton:{name}", interpreter.freeze_launch(kernel, grid, args, kwargs), tensors)
    else:
        fill = placeholders.for_triton(name, args) or _bytes_up_to_a_total(kernel.arg_names, args, tokens)
        task = kernel_task(f"triton:{name}", fill, tensors)
    start(current_stream(), [task])
    return _Compiled(kernel, kwargs)


def _bytes_up_to_a_total(names: Sequence[str], args: Sequence[Any], rows: int) -> Callable[[], int] | None:
    """The simulated NPU counts what a kernel moves. The null NPU reads the list that says where it stops."""
    if not (lists := {"group_counts_ptr", "group_ends_ptr"}.intersection(names)):
        return None
    groups = Descriptor.of(args[names.index(name := lists.pop())])
    row = sum(x.nbytes for x in args if isinstance(x, torch.Tensor) and x.shape[:1] == (rows,)) // rows
    return lambda: row * min(max(int(groups.view[-1] if "ends" in name else groups.view.sum()), 1), rows)


def _launch_first_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
    tuner.best_config = tuner.configs[0]
    tuner.fn.run(*args, **kwargs, **tuner.best_config.kwargs)
