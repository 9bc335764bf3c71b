"""A report's remarks, grouped for reading."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from ascend_compile.report import Remark, Report


@dataclass(frozen=True)
class Fusion:
    """How often one rule fused with one kernel."""

    rule: str
    kernel: str | None
    count: int
    is_kept: bool
    """The model ran that one kernel already."""


@dataclass(frozen=True)
class Miss:
    """How often one rule missed for one reason, and what to do about it."""

    rule: str
    reason: str
    source: str | None
    count: int
    cost: int | None
    """In launches, for all `count` together."""
    advice: str
    cost_us: float | None
    """An estimate of the microseconds that all `count` add to a decode step."""


def fusions(report: Report) -> list[Fusion]:
    counts = report.count("fused", lambda remark: [(remark.rule, remark.kernel, remark.is_kept)])
    return [Fusion(rule, kernel, count, is_kept) for (rule, kernel, is_kept), count in counts.most_common()]


def misses(report: Report, can_be_mended: bool = True) -> list[Miss]:
    """The report's misses, the costliest first: by estimated time, and then by launches.

    One whose launches are not known ranks as one launch. Those that cannot be mended are such as a kernel
    that lost its race.
    """

    def key(remark: Remark) -> tuple[str, str, str | None, int | None, str]:
        return remark.rule, remark.reason or "", remark.source, remark.cost, remark.advice or ""

    prices = defaultdict(list)
    for remark in report.remarks:
        if remark.status == "missed" and remark.cost_us is not None:
            prices[key(remark)].append(remark.cost_us)
    found = []
    for each, count in report.count("missed", lambda remark: [key(remark)]).items():
        rule, reason, source, cost, remedy = each
        cost_us = count * statistics.fmean(prices[each]) if each in prices else None
        if can_be_mended != remedy.startswith("Nothing"):
            found.append(Miss(rule, reason, source, count, cost and cost * count, remedy, cost_us))
    return sorted(
        found, key=lambda miss: (-(miss.cost_us or 0), -(miss.count if miss.cost is None else miss.cost))
    )
