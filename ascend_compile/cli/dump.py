"""Compile a model from its config alone, and write what happened to it: a page, a report and each stage."""

import argparse
from pathlib import Path

from ascend_compile.cli.remote import Remote, add_model_argument
from ascend_compile.cli.terminal import progress
from ascend_compile.report import Report
from ascend_compile.viewer.folder import Folder
from ascend_compile.viewer.summary import fusions, misses

_CHIPS = ("A2", "A3", "310P", "950")
_MOST_MISSES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--target", type=str.upper, choices=_CHIPS, help="show what would fuse on this Ascend chip"
    )


def run(args: argparse.Namespace) -> int:
    import pygraphviz  # noqa: F401  (the page needs it, so fail before the slow part)

    folder = Folder(args.out.expanduser().absolute()).path
    with progress("Building the model from its config"):
        remote = Remote("dump:DryRun", args.model, args.engine_flags, args.target, folder)
    with remote, progress("Tracing and compiling"):
        remote.call("compile")
    if args.json:
        print((folder / "report.json").read_text(), end="")
    else:
        _print(Report.read(folder / "report.json"))
        print(f"\n{folder / 'index.html'}")
    return 0


def _print(report: Report) -> None:
    print(f"{report.model} on {report.device}")
    if not report.pieces:
        print("Nothing was compiled: the level is 0, the mode is NONE, or vLLM does not compile this model.")
    else:
        print(
            f"Launches in the compiled pieces: {report.launches.before} before, {report.launches.after} after"
        )
        print("\nFused" + ("" if fusions(report) else " nothing"))
        for fusion in fusions(report):
            print(f"{fusion.count:6} x {fusion.rule} ({fusion.kernel})")
        missed = misses(report)
        print("\nMissed, the costliest first" if missed else "\nMissed nothing")
        for miss in missed[:_MOST_MISSES]:
            where = f" at {miss.source}" if miss.source else ""
            cost = f", costing {miss.cost} launches" if miss.cost else ""
            print(f"{miss.count:6} x {miss.rule}{where}{cost}")
            print(*(f"{'':9}{line}" for line in (miss.reason, miss.advice) if line), sep="\n")
        if len(missed) > _MOST_MISSES:
            print(f"{'':9}The page has {len(missed) - _MOST_MISSES} more.")
    for setting in report.settings:
        if setting.reason and setting.requested is not None:
            print(f"{setting.name}={setting.requested} became {setting.effective}: {setting.reason}")
