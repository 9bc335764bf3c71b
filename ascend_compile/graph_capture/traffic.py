"""Reads observed batch sizes: from Prometheus text, or from a CSV of sizes and counts."""

import csv
import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ascend_compile.files import InputError

HISTOGRAM = "ascend_compile_batch_tokens"
BUCKETS = (*range(1, 129), *range(136, 513, 8), *range(576, 2049, 64))
"""Exact where padding costs most. A batch counts as its bucket's upper bound."""
STOCK_HISTOGRAM = "vllm:iteration_tokens_total"
MAX_BATCH = 1 << 16
_SPECULATION = "vllm:spec_decode_num_"

_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0{1,2}|\.0{4,})?")
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?[01]?\d")
# A comment or a sum, but not a spreadsheet's error such as #REF!
_NOT_DATA = r"#(?!N/A$|[A-Z/0]+[!?]$|#+$)|(grand )?total\b"
# The name of a column that numbers or dates its rows.
_INDEX = r"step|iter|iteration|(\w+[ _])?(id|i|idx|index|no\.?|#)|step[ _]?num(ber)?|.*(time|date).*|ts"
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[, '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]\d{3})+")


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
    is_scrape = re.search(r"^(# (HELP|TYPE) |[\w:]+\{.*\} )", text, re.MULTILINE)
    traffic = _from_prometheus(text) if is_scrape else _from_csv(text)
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


def _from_csv(text: str) -> Traffic:
    lines = text.splitlines()
    delimiter = next(
        (mark for mark in "\t;,|" if any(mark in line and re.match(r"\W*\d", line) for line in lines)), " "
    )
    steps: Counter[int] = Counter()
    header: list[str] = []
    columns = None
    for number, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells == header or re.match(_NOT_DATA, next(filter(None, cells)), re.IGNORECASE):
            continue
        if columns is None and not any(
            _NUMBER.match(cell.lstrip("-")) and cell[-1].isdigit() for cell in cells
        ):
            header = cells  # the last line of text before the numbers
            continue
        columns = columns or _columns(header, cells, number)
        if sum(map(bool, cells)) > max(len(header), 2):
            raise TrafficError(
                f"line {number} has more cells than the table has columns; quote or drop thousands separators"
            )
        size, count = (_whole_number(cells[i] if i < len(cells) else "", number) for i in columns)
        if not 1 <= size <= MAX_BATCH:
            raise TrafficError(f"line {number}: a batch has 1 to {MAX_BATCH} tokens, not {size}")
        steps[size] += count
    return Traffic(dict(steps))


def _columns(header: list[str], cells: list[str], line: int) -> tuple[int, int]:
    counts = [
        i for i, name in enumerate(header) if re.search("count|steps|freq|batches", name, re.IGNORECASE)
    ]
    sizes = [
        i
        for i, name in enumerate(header)
        if re.search("size|token|batch", name, re.IGNORECASE) and i not in counts
    ]
    if len(sizes) == len(counts) == 1:
        return sizes[0], counts[0]
    if any(re.fullmatch(_INDEX, name, re.IGNORECASE) for name in header):
        raise TrafficError(
            "it looks like a log with a row for each step. Give a row for each batch size, with a header "
            "that names the columns batch_size and count"
        )
    filled = [i for i, cell in enumerate(cells) if cell]
    if len(filled) != 2:
        raise TrafficError(
            f"line {line} must have two columns, or a header that names them batch_size and count"
        )
    return (filled[1], filled[0]) if counts == filled[:1] or sizes == filled[1:] else (filled[0], filled[1])


def _whole_number(cell: str, line: int) -> int:
    if match := _NUMBER.fullmatch(cell):
        return int(match[1])
    if _SCIENTIFIC.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    if _GROUPED.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    raise TrafficError(f"line {line}: {cell!r} is not a whole number; write it with digits only")
