"""How long one launch takes on a chip."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ascend_compile.timing.work import Work

L2_BYTES, L2_SPEED = 96 << 20, 3.7
"""Half of the L2 cache, which is a guess at what a weight can count on, and how much faster it is."""
_WAIT_US, _WAIT_FOR_BOTH_KINDS_US = 0.1, 2.2
# Every core has started at about this much work.
_RAMP_BYTES, _RAMP_ROWS = 1 << 20, 64


@dataclass(frozen=True)
class Chip:
    """A chip's rated figures, from the device table of Huawei's msmodeling. Rates are per microsecond."""

    soc: str
    flops: Mapping[int, float]
    """By the bytes of a number: int8, bf16 and fp32."""
    memory: float
    links: float
    """Bytes that one NPU can send within its node."""
    network: float
    node: int
    """The NPUs that `links` join."""
    is_mesh: bool
    """Each pair has a link of its own, so a smaller group uses fewer of them."""
    factors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By a curve's name, how many times longer one real device has taken. Only a profile gives these."""


CHIPS = {
    "A2": Chip("Ascend910B3", {1: 626e6, 2: 295e6, 4: 83e6}, 1.76e6, 196e3, 25e3, node=8, is_mesh=True),
    "A3": Chip(
        "Ascend910_9382", {1: 752e6, 2: 354e6, 4: 99.5e6}, 1.76e6, 196e3, 196e3, node=16, is_mesh=False
    ),
}


@dataclass(frozen=True)
class Curve:
    """One kind of kernel's time: a fixed part, the start of more cores as work grows, and the work."""

    fixed_us: float
    ramp_us: float
    memory_share: float
    """Of the chip's rated bandwidth."""
    flops_share: float
    low: float
    high: float
    """Four in five measured times lie between these multiples of the curve."""

    def us(self, work: Work, chip: Chip) -> float:
        """From the kernel's start to its end, as a profiler gives it."""
        moving = self.memory_us(work, chip) + work.cached / (chip.memory * self.memory_share * L2_SPEED)
        if work.kind == "collectives":
            moving = work.nbytes / (_link_rate(chip, work.ranks) * self.memory_share)
        computing = work.flops / (chip.flops[min(work.itemsize, 4)] * self.flops_share)
        busy = work.nbytes / _RAMP_BYTES if work.rows is None else work.rows / _RAMP_ROWS
        usual = self.fixed_us + self.ramp_us * math.sqrt(min(busy, 1)) + max(moving, computing)
        return usual * chip.factors.get(work.curve, 1)

    def memory_us(self, work: Work, chip: Chip) -> float:
        """The part of that for which no other kernel can use the memory."""
        usual = (work.nbytes - work.cached) / (chip.memory * self.memory_share)
        return usual * chip.factors.get(work.curve, 1)


# `tools/run npu python -m tools.fit_time_model` prints these.
FITTED = {
    "matmul": Curve(4.75, 3.25, 0.64, 0.86, 0.83, 1.69),
    "activations": Curve(2.61, 8.33, 0.74, 1.0, 0.7, 1.14),
    "attention": Curve(15.3, 13.52, 0.64, 0.86, 0.8, 1.2),
    "combine": Curve(22.28, 13.93, 0.64, 0.86, 0.7, 1.6),
    "dispatch": Curve(51.54, 9.97, 0.64, 0.86, 0.7, 1.6),
    "elementwise": Curve(1.31, 6.48, 1.0, 1.0, 0.73, 1.96),
    "experts": Curve(4.0, 0.0, 0.8, 1.0, 0.7, 1.6),
    "gating": Curve(4.39, 26.29, 0.04, 1.0, 0.7, 1.6),
    "indexing": Curve(7.39, 14.24, 1.0, 1.0, 0.64, 2.86),
    "int8 matmul": Curve(6.44, 5.54, 0.64, 0.41, 0.86, 1.23),
    "norms": Curve(2.14, 5.28, 0.44, 1.0, 0.81, 1.91),
    "other": Curve(12.57, 17.77, 0.08, 1.0, 0.42, 2.32),
    "quantisation": Curve(5.53, 5.97, 0.51, 1.0, 0.64, 1.38),
    "rows": Curve(3.75, 2.79, 0.64, 0.86, 0.7, 1.6),
    "sparse attention": Curve(42.92, 41.72, 0.64, 0.86, 0.7, 1.6),
}
CURVES = {
    **FITTED,
    # A real profile has 4.4 us outside the cores, and 11.5 us in all for a decode batch's heads.
    "triton": dataclasses.replace(FITTED["norms"], fixed_us=5.8, ramp_us=10, low=0.6, high=1.4),
    # msmodeling takes 10 us and 0.7 of a link's rate. The range runs from there to a measured MoE dispatch.
    "collectives": Curve(20, 0, 0.7, 1, 0.5, 2.7),
    # A guess: nobody has published a time.
    "prefetch": dataclasses.replace(FITTED["matmul"], fixed_us=2, ramp_us=0),
}


def chip_of(soc: str) -> str:
    """Our name for the chip that CANN calls `soc`, or else that name."""
    families = {"Ascend910B": "A2", "Ascend910_93": "A3"}
    return next((chip for prefix, chip in families.items() if soc.startswith(prefix)), soc)


def launch_us(work: Work, chip: Chip) -> float:
    """What one launch adds to a replayed graph."""
    return wait_us(work) + CURVES[work.curve].us(work, chip)


def matmul_us(flops: float, chip: Chip) -> float:
    """For a large one in bf16, which the memory does not hold back."""
    return flops / (chip.flops[2] * CURVES["matmul"].flops_share)


def wait_us(work: Work) -> float:
    """The measured gaps round a kernel in a graph. They are long where it takes both kinds of core."""
    return _WAIT_FOR_BOTH_KINDS_US if len(work.units) > 1 else _WAIT_US


def _link_rate(chip: Chip, ranks: int) -> float:
    if ranks > chip.node:
        return chip.network
    return chip.links * (max(ranks - 1, 1) / (chip.node - 1) if chip.is_mesh else 1)
