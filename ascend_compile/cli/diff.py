"""Compare two dumps: fusions gained and lost, and launches. Exits with 1 on a loss."""

import argparse
import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

from ascend_compile.cli.terminal import print_table
from ascend_compile.files import InputError
from ascend_compile.report import Report
from ascend_compile.viewer.summary import misses

FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", metavar="A", type=Path, help="the earlier dump: its folder, or its report.json"
    )
    parser.add_argument("new", metavar="B", type=Path, help="the later one")


def run(args: argparse.Namespace) -> int:
    old, new = _read(args.old.expanduser()), _read(args.new.expanduser())
    before, after = _fused(old), _fused(new)
    known = {(miss.rule, miss.reason) for miss in misses(old)}
    result: dict[str, Any] = {
        "format": FORMAT,
        "gained": dict(after - before),
        "lost": dict(before - after),
        "launches": [old.launches.after, new.launches.after],
        "new_misses": [dataclasses.asdict(m) for m in misses(new) if (m.rule, m.reason) not in known],
    }
    # A dump with nothing compiled has counted no launches.
    result["loss"] = bool(result["lost"]) or 0 < old.launches.after < new.launches.after
    if args.json:
        print(json.dumps(result, indent=1))
        return result["loss"]
    for name, report in ("A", old), ("B", new):
        print(f"{name}: {report.model or 'torch.compile'} on {report.device}")
    rows = [(rule, before[rule], after[rule]) for rule in sorted({*before, *after})]
    rows.append(("launches", old.launches.after, new.launches.after))
    print()
    print_table([("", "A", "B", ""), *((name, a, b, f"{b - a:+}" if a != b else "") for name, a, b in rows)])
    print()
    for miss in result["new_misses"]:
        print(f"Newly missed: {miss['count']} x {miss['rule']} at {miss['source']}: {miss['reason']}")
    for change in "gained", "lost":
        print(f"Fusions {change}: {', '.join(result[change]) or 'none'}")
    if result["loss"] and not result["lost"]:
        print("B launches more kernels.")
    return result["loss"]


def _fused(report: Report) -> Counter[str]:
    """A fusion that became part of a larger one is not lost."""
    return report.count("fused", lambda remark: (remark.rule, *remark.includes))


def _read(path: Path) -> Report:
    """A server's dump has a folder for each rank, and the first speaks for it."""
    if not path.is_dir():
        return Report.read(path)
    for report in path / "report.json", path / "rank_0_dp_0" / "report.json":
        if report.exists():
            return Report.read(report)
    raise InputError(f"{path} is not a dump: it has no report.json")
