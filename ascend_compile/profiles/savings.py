"""Prices what we would remove from a stock server's profile.

A profile does not show which kernel reads which. So each price is the most that its rule could save.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ascend_compile.profiles.reading import MeasuredKernel, Profile
from ascend_compile.timing.chips import CURVES, L2_SPEED
from ascend_compile.timing.machine import EVENT_US

_GENERATED = re.compile(r"triton:\w+_[0-9a-f]{8}(_tiles)?")
_ROW_BY_ROW = re.compile(r"ScatterPaKvCache|ReshapeAndCache|triton:\w*(norm|rope|muls_add)")
_KEEPS_STATE = re.compile("recurrent|conv1d", re.IGNORECASE)
_GENERATED_US = CURVES["triton"].fixed_us + CURVES["triton"].ramp_us / 2
"""What the one real profile has for a Triton kernel in a decode step."""


@dataclass(frozen=True)
class Saving:
    """What one rule would save, over the whole file."""

    rule: str
    launches: int
    us: float
    is_modelled: bool
    """Whether it rests on the time model, and not only on times that were measured."""


def is_ours(profile: Profile) -> bool:
    return any(_GENERATED.fullmatch(kernel.name) for kernel in profile.kernels)


def savings(profile: Profile, collectives: Mapping[int, float]) -> list[Saving]:
    """`collectives` has each one's time without its wait for other ranks."""
    fusions = [*_fusions(profile)]
    found = [
        Saving(rule, sum(n for *_, n, _ in own), round(sum(us for *_, us in own), 3), is_modelled)
        for rule, is_modelled in (("fusion", False), ("generate", True))
        if (own := [each for each in fusions if each[0] == is_modelled])
    ]
    gathers, padding = [*_gathers_at_tails(profile, collectives)], sum(_work_on_padding(profile))
    found += [
        Saving("merge_collectives", 0, round(sum(gathers), 3), False),
        Saving("routed_rows", 0, round(padding, 3), True),
        Saving("prefetch", 0, round(sum(_prefetches(profile, collectives)), 3), True),
    ]
    return [each for each in found if each.us > 0]


def _gathers_at_tails(profile: Profile, collectives: Mapping[int, float]) -> Iterator[float]:
    """A gather that comes between the experts' combine and an all-reduce."""
    names = [(profile.kernels[profile.kernel[i]].name, i) for i in sorted(collectives)]
    for (before, _), (name, i), (after, _) in zip(names, names[1:], names[2:], strict=False):
        if "Combine" in before and (name, after) == ("HcclAllGather", "HcclAllReduce"):
            yield collectives[i]


def _work_on_padding(profile: Profile) -> Iterator[float]:
    """After a dispatch, an activation between two grouped matmuls runs over the whole buffer."""
    kernels = [*map(profile.kernels.__getitem__, profile.kernel)]
    for i in range(2, len(kernels) - 1):
        if kernels[i - 1].kind == kernels[i + 1].kind == "experts" and "Dispatch" in kernels[i - 2].name:
            yield max(profile.us[i] - _GENERATED_US, 0) * ("Quant" not in kernels[i].name)


def _fusions(profile: Profile) -> Iterator[tuple[bool, int, float]]:
    """Small kernels that follow each other become one. Where one is a norm, that one takes the others in."""
    is_small, inside = [*map(_is_small, profile.kernels)], profile.graph_streams

    def group(i: int) -> int | None:
        stream = profile.stream[i]
        return stream if is_small[profile.kernel[i]] and (inside is None or stream in inside) else None

    for stream, neighbours in itertools.groupby(range(len(profile.us)), group):
        if stream is not None and len(rows := [*neighbours]) > 1:
            kinds, times = (
                [profile.kernels[profile.kernel[i]].kind for i in rows],
                [profile.us[i] for i in rows],
            )
            is_modelled = "triton" not in kinds and not (len(rows) == 2 and kinds.count("norms") == 1)
            if (saved := sum(times) - max(*times, _GENERATED_US * is_modelled)) > 0:
                yield is_modelled, len(rows) - 1, saved


def _is_small(kernel: MeasuredKernel) -> bool:
    is_row_by_row = kernel.kind in ("elementwise", "norms", "quantisation") or _ROW_BY_ROW.match(kernel.name)
    return bool(is_row_by_row and not _KEEPS_STATE.search(kernel.name))


def _prefetches(profile: Profile, collectives: Mapping[int, float]) -> Iterator[float]:
    """While a collective runs, the next matmul could read its weight."""
    idle_us, inside = 0.0, profile.graph_streams
    for i, kernel in enumerate(map(profile.kernels.__getitem__, profile.kernel)):
        if kernel.kind == "matmul" and (inside is None or profile.stream[i] in inside):
            reading_us = profile.us[i] - CURVES["matmul"].fixed_us - CURVES["matmul"].ramp_us
            yield max(min(idle_us, reading_us) * (1 - 1 / L2_SPEED) - EVENT_US, 0)
        idle_us = 0 if kernel.kind in ("matmul", "experts") else max(idle_us, collectives.get(i, 0))
