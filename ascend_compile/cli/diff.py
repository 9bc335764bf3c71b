"""Compare two dumps, or a dump with stock: fusions gained and lost, and launches. Exits with 1 on a loss."""

import argparse
import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

from ascend_compile.cli.step_tables import print_steps
from ascend_compile.cli.terminal import print_table
from ascend_compile.files import InputError, Json
from ascend_compile.report import Report
from ascend_compile.timing.step import StepComparison, compare
from ascend_compile.viewer.summary import misses

FORMAT = 1
_STOCK = "stock"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old",
        metavar="A",
        type=Path,
        help=f"the earlier dump: its folder, or its report.json. The word {_STOCK} means vllm-ascend alone",
    )
    parser.add_argument("new", metavar="B", type=Path, help="the later one")


def run(args: argparse.Namespace) -> int:
    old, new = _read_both(args.old.expanduser(), args.new.expanduser())
    with_stock = old.is_stock or new.is_stock
    before, after = _fused(old, with_stock), _fused(new, with_stock)
    known, steps = {(miss.rule, miss.reason) for miss in misses(old)}, _common_steps(old, new)
    if with_stock and not steps:
        raise InputError("only a dump from the null NPU, of the same batch, can be compared with stock")
    launches = [steps[0].baseline.launches, steps[0].ours.launches] if steps else None
    result: Json = {
        "format": FORMAT,
        "gained": dict(after - before),
        "lost": dict(before - after),
        "launches": launches or [old.launches.after, new.launches.after],
        "steps": [dataclasses.asdict(step) for step in steps],
        "new_misses": [dataclasses.asdict(m) for m in misses(new) if (m.rule, m.reason) not in known],
        "caveat": _caveat(old, new),
    }
    # A dump with nothing compiled has counted no launches.
    counts_alike = bool(steps) or not (old.steps or new.steps)
    launches_more = counts_alike and 0 < result["launches"][0] < result["launches"][1]
    result["loss"] = (bool(result["lost"]) or launches_more) and not result["caveat"]
    if args.json:
        print(json.dumps(result, indent=1))
        return result["loss"]
    for name, report in ("A", old), ("B", new):
        print(f"{name}: {report.model or 'torch.compile'} on {report.device}" + ", stock" * report.is_stock)
    rows: list[tuple[Any, ...]] = [(rule, before[rule], after[rule]) for rule in sorted({*before, *after})]
    if counts_alike:
        rows.append(("launches in a step" if steps else "launches", *result["launches"]))
    print()
    print_table([("", "A", "B", ""), *((name, a, b, f"{b - a:+}" if a != b else "") for name, a, b in rows)])
    print()
    if steps:
        print_steps(steps, ("A", "B"))
        print()
    if result["caveat"]:
        print(result["caveat"])
        return result["loss"]
    for miss in result["new_misses"]:
        print(f"Newly missed: {miss['count']} x {miss['rule']} at {miss['source']}: {miss['reason']}")
    for change in "gained", "lost":
        print(f"Fusions {change}: {', '.join(result[change]) or 'none'}")
    if not counts_alike:
        print("Launches are not compared, since the two dumps did not count the same step.")
    if with_stock:
        print("Stock's own passes report no fusions, so the launches are the measure of the gain.")
    if result["loss"] and not result["lost"]:
        print("B launches more kernels.")
    return result["loss"]


def _fused(report: Report, against_stock: bool) -> Counter[str]:
    """A fusion that became part of a larger one is not lost."""
    if against_stock:
        return report.count("fused", lambda remark: [] if remark.is_kept else [remark.rule])
    return report.count("fused", lambda remark: (remark.rule, *remark.includes))


def _common_steps(old: Report, new: Report) -> list[StepComparison]:
    earlier = {step.tokens: step.ours for step in old.steps}
    return [
        compare(step.tokens, step.requests, earlier[step.tokens], step.ours)
        for step in new.steps
        if step.tokens in earlier
    ]


def _caveat(old: Report, new: Report) -> str | None:
    if bool(old.caveat) == bool(new.caveat):
        return None
    return (
        f"{'A' if old.caveat else 'B'} is a preview, of another graph than vllm-ascend builds. "
        "So no difference counts as a gain or a loss. Make both dumps in the same way."
    )


def _read_both(old: Path, new: Path) -> tuple[Report, Report]:
    if _means_stock(old):
        report = _read(new)
        return _stock_beside(report, new), report
    report = _read(old)
    return report, _stock_beside(report, old) if _means_stock(new) else _read(new)


def _means_stock(path: Path) -> bool:
    return str(path) == _STOCK and not path.exists()


def _stock_beside(report: Report, path: Path) -> Report:
    if not report.steps:
        raise InputError(
            f"{path} has no count of stock's launches. A dump has one if it is made on the null NPU: "
            "tools/run npu ascend-compile dump MODEL --out DIR"
        )
    steps = {(step.tokens, step.requests): step.baseline for step in report.steps}
    return Report.of_stock(report.model, report.device, steps)


def _read(path: Path) -> Report:
    """A server's dump has a folder for each rank, and the first speaks for it."""
    if not path.is_dir():
        return Report.read(path)
    for report in path / "report.json", path / "rank_0_dp_0" / "report.json":
        if report.exists():
            return Report.read(report)
    raise InputError(f"{path} is not a dump: it has no report.json")
