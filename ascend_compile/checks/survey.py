"""Tries each of a device's kernels on its op's examples, for `ascend-compile doctor`."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from ascend_compile.checks.trial import DeviceFault, Trial
from ascend_compile.devices.base import Device
from ascend_compile.ops import Args, Layout
from ascend_compile.ops.kernel import Declined, Kernel, Site

_ROUNDS = 15


@dataclass(frozen=True)
class Row:
    """What `doctor` found of one kernel."""

    kernel: str
    status: Literal["passed", "failed", "faulted", "skipped"]
    confirmed: bool
    reason: str | None = None
    error: float | None = None
    speedup: float | None = None


def survey(device: Device) -> Iterator[Row]:
    for kernel in (*device.kernels, *(device.generator.samples() if device.generator else ())):
        try:
            yield _try_examples(device, kernel)
        except Declined as refusal:
            yield Row(kernel.name, "skipped", kernel.confirmed, str(refusal))
        except DeviceFault:
            yield Row(
                kernel.name,
                "faulted",
                kernel.confirmed,
                "it faulted the device, so no later kernel was tried",
            )
            return


def usable_examples(device: Device, kernel: Kernel) -> list[Args]:
    """The op's examples that the kernel takes, in each half-precision dtype; Declined if there are none."""
    usable, refusal = [], Declined("it needs several ranks, and is checked when an engine starts")
    for example in filter(kernel.covers, kernel.op.examples):
        for dtype in torch.bfloat16, torch.float16:
            layouts = {name: _with_dtype(value, dtype) for name, value in example.items()}
            try:
                device.require_usable(
                    kernel, kernel.op.generate(layouts, torch.device("meta")), Site(weights=layouts.keys())
                )
            except Declined as reason:
                refusal = reason
            else:
                usable.append(layouts)
    if not usable:
        raise refusal
    return usable


def _with_dtype(value: object, dtype: torch.dtype) -> object:
    is_float = isinstance(value, Layout) and value.dtype.is_floating_point
    return dataclasses.replace(value, dtype=dtype) if is_float else value  # type: ignore[type-var]


def _try_examples(device: Device, kernel: Kernel) -> Row:
    examples, worst = usable_examples(device, kernel), 0.0
    for layouts in examples:
        # The reference runs on the CPU, so that it does not depend on the device that is in question.
        verdict = Trial(device, str(kernel.op), kernel).compare(
            layouts, lambda args: kernel.op(**_on_cpu(args))
        )
        if verdict.failure:
            error = verdict.error if verdict.error and math.isfinite(verdict.error) else None
            return Row(kernel.name, "failed", kernel.confirmed, verdict.failure, error)
        worst = max(worst, verdict.error or 0)
    return Row(kernel.name, "passed", kernel.confirmed, None, worst, _speedup(device, kernel, examples[0]))


def _on_cpu(args: Args) -> Args:
    return {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in args.items()}


@torch.no_grad()
def _speedup(device: Device, kernel: Kernel, layouts: Args) -> float:
    args, ratios = kernel.op.generate(layouts, device.torch_device), []
    for _ in range(_ROUNDS):
        seconds = []
        for contender in kernel.op, kernel.run:
            start = time.perf_counter()
            contender(**args)
            device.synchronize()
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)
