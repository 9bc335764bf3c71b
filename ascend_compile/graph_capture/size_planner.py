"""Chooses capture sizes: valid for the engine, within a budget, and with the least padding."""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

HISTOGRAM = "ascend_compile_batch_tokens"
"""The metric in which a server counts its batch sizes, for `plan` to read."""
BUCKETS = (*range(1, 129), *range(136, 513, 8), *range(576, 2049, 64))
"""Exact where padding costs most. A batch counts as its bucket's upper bound."""


@dataclass(frozen=True)
class Constraints:
    """What the engine and the budget allow of capture sizes."""

    max_tokens: int
    max_requests: int
    query_length: int = 1
    """Tokens for each request in a decode step: one more than the draft tokens."""
    token_multiple: int = 1
    """The tensor-parallel size if sequence parallelism is on, and otherwise 1."""
    graphs_per_mixed_size: int = 1
    """The number of pieces for PIECEWISE, 1 for FULL, and 0 if mixed batches are not captured."""
    graphs_per_decode_size: int = 1
    max_graphs: int | None = None
    max_bytes: int | None = None
    bytes_per_token: int = 0


@dataclass
class Plan:
    """The capture sizes that were chosen."""

    mixed: list[int]
    """Token counts of the graphs for any batch."""
    decode: list[int]
    """Request counts of the graphs for uniform decode batches."""
    reasons: list[str] = field(default_factory=list)
    """Why these differ from the sizes that were asked for."""
    warnings: list[str] = field(default_factory=list)


def plan(mixed: Collection[int], decode: Collection[int], limits: Constraints) -> Plan:
    result, length = Plan([], []), limits.query_length
    most_tokens, ceiling = limits.max_tokens, f"the scheduler's {limits.max_tokens} tokens"
    if limits.max_bytes and limits.max_bytes < most_tokens * limits.bytes_per_token:
        most_tokens = limits.max_bytes // limits.bytes_per_token
        ceiling = f"the {most_tokens} tokens that fit max_graph_bytes={limits.max_bytes}"

    def valid(kind: str, sizes: Collection[int], step: int, most: int, above: str) -> list[int]:
        top = most // step * step
        kept = sorted({min(math.ceil(size / step) * step, top) for size in sizes} - {0})
        if too_large := sorted(size for size in sizes if size > most):
            result.reasons.append(f"{kind} sizes {too_large} are above {above}")
        if uneven := sorted(size for size in sizes if size % step and size <= most):
            result.reasons.append(
                f"{kind} sizes {uneven} do not divide among {limits.token_multiple} ranks "
                "with sequence parallelism"
            )
        return kept

    if limits.graphs_per_mixed_size:
        result.mixed = valid("mixed", mixed, limits.token_multiple, most_tokens, ceiling)
    if limits.graphs_per_decode_size:
        step = limits.token_multiple // math.gcd(limits.token_multiple, length)
        most = min(limits.max_requests, most_tokens // length)
        above = f"max_num_seqs={most}" if most == limits.max_requests else ceiling
        result.decode = valid("decode", decode, step, most, above)
    _fit_graph_budget(result, limits)

    covered = max([*result.mixed, *(requests * length for requests in result.decode)], default=0)
    fullest = min(limits.max_requests * length, limits.max_tokens)
    if covered < fullest:
        result.warnings.append(
            f"decode batches of {covered + 1} to {fullest} tokens have no graph, and run uncaptured"
        )
    return result


def _fit_graph_budget(result: Plan, limits: Constraints) -> None:
    per_mixed, per_decode, budget = (
        limits.graphs_per_mixed_size,
        limits.graphs_per_decode_size,
        limits.max_graphs,
    )
    needed = len(result.mixed) * per_mixed + len(result.decode) * per_decode
    if budget is None or needed <= budget:
        return
    # Decode graphs come first: they are the cheapest and the most used. One mixed size stays if it can.
    reserved = per_mixed if result.mixed and per_mixed + (per_decode if result.decode else 0) <= budget else 0
    decode = _thin(result.decode, (budget - reserved) // max(per_decode, 1))
    mixed = _thin(result.mixed, (budget - len(decode) * per_decode) // max(per_mixed, 1))
    for kind, before, after in ("mixed", result.mixed, mixed), ("decode", result.decode, decode):
        if dropped := sorted(set(before) - set(after)):
            result.reasons.append(
                f"{kind} sizes {dropped} are dropped: {needed} graphs exceed max_graphs={budget}"
            )
    if result.mixed and not mixed:
        result.warnings.append(
            f"one mixed size needs {per_mixed} graphs and max_graphs is {budget}, so prefill runs "
            "uncaptured; raise max_graphs, or set cudagraph_mode to FULL_DECODE_ONLY"
        )
    result.mixed, result.decode = mixed, decode


def _thin(sizes: list[int], count: int) -> list[int]:
    """Keeps `count` of the sizes. With no traffic to go by, each size is taken to be as busy as any."""
    return least_padding(dict.fromkeys(sizes, 1), count)


def padding(traffic: Mapping[int, int], sizes: Sequence[int]) -> int:
    """The padded tokens, when each batch takes the next size up. Larger batches run as they are."""
    return sum(
        (sizes[bisect.bisect_left(sizes, batch)] - batch) * steps
        for batch, steps in traffic.items()
        if sizes and batch <= sizes[-1]
    )


def least_padding(traffic: Mapping[int, int], count: int, multiple: int = 1) -> list[int]:
    """At most `count` sizes that cover every batch in `traffic` with the fewest padded tokens."""
    rounded: dict[int, int] = {}
    for batch, steps in sorted(traffic.items()):
        size = math.ceil(batch / multiple) * multiple
        rounded[size] = rounded.get(size, 0) + steps
    # A size that no batch rounds to could shrink to one that does, so these are the only candidates.
    sizes = [size for size, steps in rounded.items() if steps]
    if count >= len(sizes) or count == 0:
        return sizes[:count]
    steps_below = [0, *itertools.accumulate(rounded[size] for size in sizes)]

    def tokens(start: int, stop: int) -> int:
        return sizes[stop - 1] * (steps_below[stop] - steps_below[start])

    best = [tokens(0, stop) if stop else 0 for stop in range(len(sizes) + 1)]
    splits = []
    for _ in range(count - 1):
        best, split = _with_one_more_size(best, tokens)
        splits.append(split)
    chosen, stop = [sizes[-1]], len(sizes)
    for split in reversed(splits):
        if stop := split[stop]:
            chosen.append(sizes[stop - 1])
    return chosen[::-1]


def _with_one_more_size(best: list[int], tokens: Callable[[int, int], int]) -> tuple[list[int], list[int]]:
    """`tokens` is a Monge array, so the best split never moves left as the range grows."""
    better, split = [0] * len(best), [0] * len(best)

    def solve(low: int, high: int, first: int, last: int) -> None:
        if low <= high:
            stop = (low + high) // 2
            starts = range(first, min(last, stop - 1) + 1)
            better[stop], split[stop] = min((best[start] + tokens(start, stop), start) for start in starts)
            solve(low, stop - 1, first, split[stop])
            solve(stop + 1, high, split[stop], last)

    solve(1, len(best) - 1, 0, len(best) - 1)
    return better, split
