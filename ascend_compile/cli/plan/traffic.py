"""Reads observed batch sizes: from Prometheus text, from vLLM's log, or from a table of sizes and counts."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ascend_compile.cli.plan.size_table import read_counts
from ascend_compile.files import InputError
from ascend_compile.graph_capture.size_planner import HISTOGRAM

STOCK_HISTOGRAM = "vllm:iteration_tokens_total"
MAX_BATCH = 1 << 16
_SPECULATION = "vllm:spec_decode_num_"

_SCRAPE = re.compile(r"^(# (HELP|TYPE) |[\w:]+\{.*\} )", re.MULTILINE)
_LOG_LINE = re.compile(r"\b(INFO|WARNING)\W.{0,20}\d\d-\d\d \d\d:\d\d:\d\d")
_LOG_COLUMNS = ["Unpadded Tokens", "Padded Tokens", "Num Paddings", "Runtime Mode", "Count"]
_LOG_HEADER = re.compile(r"\| (Unpadded Tokens +\| Padded Tokens[\w |]*)\|")
_LOG_ROW = re.compile(
    r"\| (?P<size>\d+) +\| \d+ +\| \d+ +\| (CUDAGraphMode\.)?(FULL|PIECEWISE|NONE)\b"
    r"( +\| (?P<count>\d+) +\|)?"
)
_ACCEPTANCE_RATES = re.compile(r"Per-position acceptance rate: ((?:[\d.]+, )+)")


class TrafficError(InputError):
    """A file or a scrape cannot be read as batch sizes."""


@dataclass(frozen=True)
class Traffic:
    """The batch sizes that a server has seen."""

    steps: dict[int, int]
    """How many steps had each number of tokens."""
    unsized: int = 0
    """Steps beyond the histogram's last bucket."""
    draft_tokens: int | None = None
    """For each request in a decode step, where the source tells."""
    is_estimated: bool = False
    """The steps were spread over wide buckets, or scaled by the share of drafts that were accepted."""


def parse_traffic(text: str) -> Traffic:
    if _LOG_HEADER.search(text) or _LOG_ROW.search(text):
        traffic = _from_log(text)
    elif _SCRAPE.search(text):
        traffic = _from_prometheus(text)
    elif _LOG_LINE.search(text):
        raise TrafficError("it is a log with no table of steps; start the server with --cudagraph-metrics")
    else:
        traffic = Traffic(dict(read_counts(text)))
    if wrong := [size for size in traffic.steps if not 1 <= size <= MAX_BATCH]:
        raise TrafficError(f"a batch has 1 to {MAX_BATCH} tokens, not {wrong[0]}")
    if not any(traffic.steps.values()):
        raise TrafficError("it records no steps")
    return replace(traffic, steps={size: count for size, count in sorted(traffic.steps.items()) if count})


def _from_prometheus(text: str) -> Traffic:
    positions = _samples(text, f"{_SPECULATION}accepted_tokens_per_pos_total")
    draft_tokens = len({labels.get("position") for labels, _ in positions})
    if buckets := _buckets(text, HISTOGRAM):
        unsized = buckets.pop(math.inf)
        return Traffic({math.ceil(bound): count for bound, count in buckets.items()}, unsized, draft_tokens)
    if not (buckets := _buckets(text, STOCK_HISTOGRAM)):
        raise TrafficError(
            f"it has no {HISTOGRAM} or {STOCK_HISTOGRAM} histogram; is it whole, and from a vLLM server "
            "without --disable-log-stats?"
        )
    unsized, scale = buckets.pop(math.inf), _computed_per_counted_token(text)
    steps: Counter[int] = Counter()
    is_estimated = scale != 1
    for (low, high), count in zip(itertools.pairwise([0, *buckets]), buckets.values(), strict=True):
        top = min(max(math.floor(high * scale), 1), MAX_BATCH)
        sizes = range(min(math.floor(low * scale) + 1, top), top + 1)
        is_estimated |= count > 0 and len(sizes) > 1
        steps.update(_spread(count, sizes))
    return Traffic(dict(steps), unsized, draft_tokens, is_estimated)


def _computed_per_counted_token(text: str) -> float:
    """vLLM's histogram counts the draft tokens that were accepted, but a step computes them all."""
    drafts, proposed, accepted = (
        sum(value for _, value in _samples(text, f"{_SPECULATION}{name}_total"))
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    return (drafts + proposed) / (drafts + accepted) if drafts else 1


def _spread(count: int, sizes: range) -> dict[int, int]:
    """As evenly as whole steps allow. The largest size always gets one, so a plan covers the whole bucket."""
    return {size: count * (i + 1) // len(sizes) - count * i // len(sizes) for i, size in enumerate(sizes)}


def _buckets(text: str, histogram: str) -> dict[float, int]:
    """The steps in each bucket, by its upper bound, for all engines together."""
    at_most: dict[float, int] = Counter()
    for labels, value in _samples(text, f"{histogram}_bucket"):
        if not re.fullmatch(r"\+Inf|\d{1,9}(\.\d+)?(e\+?0?\d)?", labels.get("le", "")):
            raise TrafficError(f"its {histogram} histogram has a bucket with no usable bound: {labels}")
        at_most[float(labels["le"])] += value
    bounds = sorted(at_most)
    counts = [b - a for a, b in itertools.pairwise([0, *(at_most[bound] for bound in bounds)])]
    if bounds and (bounds[-1] != math.inf or min(counts) < 0):
        raise TrafficError(f"its {histogram} histogram is cut short")
    return dict(zip(bounds, counts, strict=True))


def _samples(text: str, name: str) -> list[tuple[dict[str, Any], int]]:
    from prometheus_client.parser import text_string_to_metric_families

    lines = [line.strip() for line in text.splitlines() if line.lstrip().startswith(name)]
    try:
        families = text_string_to_metric_families("\n".join(lines))
        samples = [(sample.labels, int(sample.value)) for family in families for sample in family.samples]
        if any(value < 0 for _, value in samples):
            raise ValueError("a count is negative")
    except (ValueError, IndexError, OverflowError) as error:
        raise TrafficError(f"its metric {name} is malformed or cut short: {error}") from error
    return samples


def _from_log(text: str) -> Traffic:
    """Each table counts one engine's steps since its last table, so all rows add up.

    A row is known by its own shape. Prefixes, colours, JSON and other engines' lines then make no difference.
    """
    for columns in _LOG_HEADER.findall(text):
        if [name.strip() for name in columns.split("|")] != _LOG_COLUMNS:
            raise TrafficError(f"its table has the columns {columns!r}, and must have {_LOG_COLUMNS}")
    steps: Counter[int] = Counter()
    for row in _LOG_ROW.finditer(text):
        if not row["count"]:
            line = text.count("\n", 0, row.start()) + 1
            raise TrafficError(f"line {line}: the table's row is cut short; delete that line")
        steps[int(row["size"])] += int(row["count"])
    rates = _ACCEPTANCE_RATES.findall(text)
    return Traffic(dict(steps), draft_tokens=max((each.count(",") for each in rates), default=None))
