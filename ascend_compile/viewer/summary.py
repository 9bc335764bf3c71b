"""A report's remarks, grouped for reading."""

from dataclasses import dataclass

from ascend_compile.report import Report
from ascend_compile.viewer.advice import advice


@dataclass(frozen=True)
class Fusion:
    """How often one rule fused with one kernel."""

    rule: str
    kernel: str | None
    count: int


@dataclass(frozen=True)
class Miss:
    """How often one rule missed for one reason, and what to do about it."""

    rule: str
    reason: str
    source: str | None
    count: int
    cost: int | None
    """In launches, for all `count` together."""
    advice: str | None


def fusions(report: Report) -> list[Fusion]:
    counts = report.count("fused", lambda remark: [(remark.rule, remark.kernel)])
    return [Fusion(rule, kernel, count) for (rule, kernel), count in counts.most_common()]


def misses(report: Report) -> list[Miss]:
    """The report's misses, the costliest first. One of unknown cost ranks as one launch."""
    counts = report.count(
        "missed", lambda remark: [(remark.rule, remark.reason or "", remark.source, remark.cost)]
    )
    found = [
        Miss(rule, reason, source, count, cost and cost * count, advice(reason))
        for (rule, reason, source, cost), count in counts.items()
    ]
    return sorted(found, key=lambda miss: -(miss.count if miss.cost is None else miss.cost))
