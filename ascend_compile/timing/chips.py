"""How long one launch takes on a chip."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ascend_compile.timing.work import Work

WAIT_US = 1.1
"""The measured gap before each kernel of a static graph."""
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
        rate = _link_rate(chip, work.ranks) if work.kind == "collectives" else chip.memory
        moving = work.nbytes / (rate * self.memory_share)
        computing = work.flops / (chip.flops[min(work.itemsize, 4)] * self.flops_share)
        busy = work.nbytes / _RAMP_BYTES if work.rows is None else work.rows / _RAMP_ROWS
        return self.fixed_us + self.ramp_us * math.sqrt(min(busy, 1)) + max(moving, computing)


# `tools/run npu python -m tools.fit_time_model` prints these.
FITTED = {
    "matmul": Curve(3.96, 5.17, 0.68, 0.83, 0.77, 1.95),
    "attention": Curve(14.9, 14.21, 0.68, 0.83, 0.79, 1.21),
    "elementwise": Curve(1.36, 6.4, 1.0, 1.0, 0.72, 1.93),
    "indexing": Curve(8.5, 14.96, 0.88, 1.0, 0.48, 6.31),
    "int8 matmul": Curve(7.62, 7.07, 0.68, 0.69, 0.8, 1.32),
    "norms": Curve(3.01, 4.84, 0.49, 1.0, 0.68, 1.33),
    "other": Curve(15.4, 0.0, 0.15, 1.0, 0.55, 2.99),
    "quantisation": Curve(5.53, 5.97, 0.51, 1.0, 0.64, 1.38),
}
CURVES = {
    **FITTED,
    # The vendor's files do not say how tokens were routed.
    "experts": FITTED["matmul"],
    # vllm-ascend reports 9 to 12 us for three of its Triton kernels, each over a decode batch's heads.
    "triton": dataclasses.replace(FITTED["norms"], ramp_us=12, low=0.5, high=1.5),
    # msmodeling takes 10 us and 0.7 of a link's rate. The only measured ones, an MoE dispatch and a combine
    # of one token, take 54 and 40 us. The range spans them all.
    "collectives": Curve(20, 0, 0.7, 1, 0.5, 2.7),
}


def chip_of(soc: str) -> str:
    """Our name for the chip that CANN calls `soc`, or else that name."""
    families = {"Ascend910B": "A2", "Ascend910_93": "A3"}
    return next((chip for prefix, chip in families.items() if soc.startswith(prefix)), soc)


def launch_us(work: Work, chip: Chip) -> float:
    """What one launch adds to a replayed graph."""
    return WAIT_US + CURVES[work.kind].us(work, chip)


def _link_rate(chip: Chip, ranks: int) -> float:
    if ranks > chip.node:
        return chip.network
    return chip.links * (max(ranks - 1, 1) / (chip.node - 1) if chip.is_mesh else 1)
