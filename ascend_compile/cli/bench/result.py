"""A benchmark's result: its file, its tables and its chart."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from ascend_compile.cli.estimate import Estimate
from ascend_compile.cli.step_tables import milliseconds
from ascend_compile.cli.terminal import print_table
from ascend_compile.files import InputError, Json, read_versioned

FORMAT = 1
Result = Json
"""Its `measures` are samples, by measure and then by contender, in the order of the rounds."""

MEASURES = {
    "decode_1": ("Decode step, batch 1", "ms"),
    "decode_8": ("Decode step, batch 8", "ms"),
    "decode_32": ("Decode step, batch 32", "ms"),
    "decode_long": ("Decode step, 2,000-token context", "ms"),
    "prefill": ("Prefill of 512 tokens", "ms"),
    "model_part": ("The model's part of a batch-1 step", "ms"),
    "floor": ("Floor: reading the weights once", "ms"),
    "launches": ("Launches in a decode step, batch 1", ""),
    "launches_8": ("Launches, batch 8", ""),
    "launches_32": ("Launches, batch 32", ""),
    "cold_start": ("Cold start, whole process", "s"),
    "warm_start": ("Warm start, whole process", "s"),
    "cold_engine": ("Cold start, after imports and config", "s"),
    "warm_engine": ("Warm start, after imports and config", "s"),
    "compile": ("Compile time, with Dynamo", "s"),
    "backend": ("Compile time, backend alone", "s"),
    "graph_memory": ("Graph memory", "MiB"),
    "peak_memory": ("Peak memory", "MiB"),
}
_SCALES = {"ms": 1e3, "s": 1, "MiB": 2**-20, "": 1}


def read_result(path: Path) -> Result:
    result = read_versioned(path, "benchmark result", FORMAT)
    try:
        for by_contender in result["measures"].values():
            for samples in by_contender.values():
                math.isfinite(statistics.median(samples))
        return {name: result[name] for name in ("model", "machine", "measures")} | result
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is not a whole benchmark result: {error!r}") from error


def read_estimates(path: Path, context: int) -> dict[str, dict[str, list[float]]]:
    """By measure and contender, the estimate and the ends of its range, in seconds."""
    estimate = Estimate.read(path)
    if estimate.context != context:
        raise InputError(f"{path} is for another context than bench times; estimate with --context {context}")
    names = "vllm-ascend", f"O{estimate.level}"
    return {
        f"decode_{step.requests}": {
            name: [us / 1e6 for us in (side.step_us, *side.range_us)]
            for name, side in zip(names, (step.baseline, step.ours), strict=True)
        }
        for step in estimate.batches
    }


def print_result(result: Result, earlier: Result | None) -> None:
    measures, names, baseline = result["measures"], list(result["errors"]), result["baseline"]
    print(f"{result['model']} in {result['dtype']} on {result['machine']}. {_how_to_read(result)}\n")
    rows = []
    for key, (title, unit) in MEASURES.items():
        if measures.get(key):
            rows.append([title, *(_figure(measures[key].get(name), unit) for name in names)])
        if estimates := result.get("estimates", {}).get(key):
            label = "  The estimate" if measures.get(key) else f"{title}, an estimate"
            rows.append([label, *(_estimate(estimates.get(name)) for name in names)])
    if not result["is_null"] and result["tolerance"]:  # running servers give no logits
        rows.append(
            [
                "Error in the logits, against O0",
                *(_error(result["errors"][name], result["tolerance"]) for name in names),
            ]
        )
    print_table([["", *names], *rows])
    if baseline in names:
        print(f"\nHow many times better than {baseline}, round by round:\n")
        others = [name for name in names if name != baseline]
        rows = [
            [title, *(_ratio(measures[key].get(baseline), measures[key].get(name)) for name in others)]
            for key, title, _ in _present(result)
        ]
        print_table([["", *others], *(row for row in rows if any(row[1:]))])
    print()
    for label, top, bottom in (
        ("O3's model part is {} times the floor.", ("model_part", "O3"), ("floor", "O0")),
        ("O3's peak memory is {} times O0's.", ("peak_memory", "O3"), ("peak_memory", "O0")),
    ):
        if ratio := _ratio(*(measures.get(key, {}).get(name) for key, name in (top, bottom))):
            print(label.format(ratio))
    if earlier:
        print(f"\nChange since the earlier result, of {earlier['model']} on {earlier['machine']}:\n")
        rows = [
            [
                title,
                *(
                    _change(earlier["measures"].get(key, {}).get(name), measures[key].get(name))
                    for name in names
                ),
            ]
            for key, title, _ in _present(result)
        ]
        print_table([["", *names], *rows])
        print("\n~ marks a change whose two ranges overlap.")


def chart(result: Result) -> str:
    """A panel of bars for each measure, with each bar's range as a line."""
    names, parts = list(result["errors"]), []
    panels, height = list(_present(result)), 44 + 18 * len(result["errors"])
    for i, (key, title, unit) in enumerate(panels):
        left, top, samples = 16 + 470 * (i % 2), 56 + height * (i // 2), result["measures"][key]
        scale = 210 / (max(map(max, samples.values())) or 1)
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{escape(title)}</text>')
        for row, name in enumerate(name for name in names if name in samples):
            values, x, y = samples[name], left + 120, top + 18 * (row + 1)
            colour = "#0a5fc2" if name == "O3" else "#d97706" if name == result["baseline"] else "#9aa5b1"
            low, middle, high = (pick(values) * scale for pick in (min, statistics.median, max))
            parts += [
                f'<text x="{x - 6}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{x}" y="{y - 11}" width="{middle:.1f}" height="14" fill="{colour}"/>',
                f'<path d="M{x + low:.1f} {y - 4}H{x + high:.1f}" stroke="black"/>',
                f'<text x="{x + high + 6:.1f}" y="{y}">{_figure(values, unit)}</text>',
            ]
    heading = escape(f"{result['model']} on {result['machine']}. Shorter is better.")
    size = f'width="950" height="{50 + height * math.ceil(len(panels) / 2)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        f'<rect {size} fill="white"/><text x="16" y="24" font-size="15">{heading}</text>'
        f"{''.join(parts)}</svg>\n"
    )


def _how_to_read(result: Result) -> str:
    if result["is_null"]:
        return "It computes nothing, so no result was checked and no step was timed."
    if result.get("is_simulated"):
        return "Its clock is a model, so every step's time is an estimate."
    apart = " The engines ran one after another, so a change in the machine's load counts as theirs."
    return "Median, and half the range." + apart * bool(result.get("in_turn"))


def _estimate(seconds: Sequence[float] | None) -> str:
    return f"{milliseconds(seconds[0] * 1e6, [end * 1e6 for end in seconds[1:]])} ms" if seconds else ""


def _present(result: Result) -> Iterator[tuple[str, str, str]]:
    return ((key, title, unit) for key, (title, unit) in MEASURES.items() if result["measures"].get(key))


def _figure(samples: Sequence[float] | None, unit: str) -> str:
    if not samples:
        return ""
    middle = statistics.median(samples) * _SCALES[unit]
    digits = 0 if middle >= 100 or not unit else 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} {unit}".strip() + _spread(samples)


def _spread(samples: Sequence[float]) -> str:
    middle = statistics.median(samples)
    return f" ±{(max(samples) - min(samples)) / 2 / middle:.0%}" if len(samples) > 1 and middle else ""


def _ratio(top: Sequence[float] | None, bottom: Sequence[float] | None) -> str:
    ratios = [a / b for a, b in zip(top or (), bottom or (), strict=False) if a and b]
    return f"{statistics.median(ratios):.2f}{_spread(ratios)}" if ratios else ""


def _change(old: Sequence[float] | None, new: Sequence[float] | None) -> str:
    if not (old and new and statistics.median(old)):
        return ""
    overlap = min(old) <= max(new) and min(new) <= max(old)
    return f"{'~' if overlap else ''}{statistics.median(new) / statistics.median(old) - 1:+.0%}"


def _error(error: float | None, tolerance: float) -> str:
    return "WRONG" if error is None else f"{error:.2g}" + (" WRONG" if error > tolerance else "")
