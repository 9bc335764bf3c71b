"""Fits the time model to one device, from the kernels whose work a profile's shapes tell."""

import statistics
from collections import defaultdict

from ascend_compile.profiles.reading import MeasuredKernel, Profile
from ascend_compile.timing.chips import CURVES, Chip
from ascend_compile.timing.work import LaunchedTensor, Work, work_of

_TOLD_BY_SHAPES = ("matmul", "norms", "quantisation", "elementwise")
"""The others' work depends on the context, the routing or the other ranks."""
_ITEMSIZES = {"INT8": 1, "UINT8": 1, "BOOL": 1, "FLOAT": 4, "INT32": 4, "INT64": 8, "UINT64": 8}


def factors_of(profile: Profile, chip: Chip) -> dict[str, float]:
    """For each curve, how many times longer than the model this device takes."""
    times, measured, modelled = (
        defaultdict(list),
        defaultdict[str, float](float),
        defaultdict[str, float](float),
    )
    for kernel, us in zip(profile.kernel, profile.us, strict=True):
        times[kernel].append(us)
    for number, samples in times.items():
        if work := _work(profile.kernels[number]):
            measured[work.curve] += len(samples) * statistics.median(samples)
            modelled[work.curve] += len(samples) * CURVES[work.curve].us(work, chip)
    return {curve: round(us / modelled[curve], 3) for curve, us in measured.items() if us}


def _work(kernel: MeasuredKernel) -> Work | None:
    sizes = [_ITEMSIZES.get(name.removeprefix("DT_"), 2) for name in kernel.dtypes.split(";")]
    inputs, outputs = (text.split(";") for text in (kernel.inputs, kernel.outputs))
    shapes = [*zip(inputs, sizes, strict=False), *((each, max(sizes[0], 2)) for each in outputs)]
    operands = [
        LaunchedTensor([*map(int, text.split(","))], size)
        for text, size in shapes
        if all(map(str.isdecimal, text.split(",")))
    ]
    return work_of(kernel.name, operands) if kernel.kind in _TOLD_BY_SHAPES and operands else None
