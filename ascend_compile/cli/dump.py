"""Compile a model from its config alone, and write what happened to it: a page, a report and each stage."""

import argparse
import dataclasses
import sys
from importlib.util import find_spec
from pathlib import Path

from ascend_compile.cli import counting
from ascend_compile.cli.remote import Remote, add_model_argument
from ascend_compile.cli.step_tables import print_steps
from ascend_compile.cli.terminal import progress
from ascend_compile.files import InputError
from ascend_compile.platform import selection
from ascend_compile.platform.commands.engine import NoDecodeStep
from ascend_compile.platform.commands.flags import refuse_broken_folder
from ascend_compile.platform.commands.weightless.question import Question
from ascend_compile.report import Report
from ascend_compile.standin.environment import Python, has_vllm_ascend, stand_in, usual_chip
from ascend_compile.timing.chips import CHIPS, CURVES
from ascend_compile.viewer.folder import Folder
from ascend_compile.viewer.summary import Miss, misses

_CHIPS = ("A2", "A3", "310P", "950")
_MOST_MISSES = 5
_REQUESTS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--target", type=str.upper, choices=_CHIPS, help="show what would fuse on this Ascend chip"
    )
    counting.add_scheme_argument(parser)


def run(args: argparse.Namespace) -> int:
    import pygraphviz  # noqa: F401  (the page needs it, so fail before the slow part)

    folder, choice = Folder(args.out.expanduser().absolute()), selection.choice()
    refuse_broken_folder(args.model)
    is_on_the_host = choice == "host" or (choice == "auto" and find_spec("vllm") and not has_vllm_ascend())
    if is_on_the_host and not args.target:
        _compile_only(Python.ours(), args, None, folder.path)
    else:
        question = Question(args.target or usual_chip(), [_REQUESTS], counting.CONTEXT, scheme=args.scheme)
        if choice == "off" and question.chip not in CHIPS:
            raise InputError(f"a dump of stock needs a chip that the stand-in plays: {' or '.join(CHIPS)}")
        with stand_in(question.chip) as python:
            (_count_stock if choice == "off" else _dump_ours)(python, args, question, folder)
    if args.json:
        print((folder.path / "report.json").read_text(), end="")
    else:
        _print(Report.read(folder.path / "report.json"))
        print(f"\n{folder.path / ('report.json' if choice == 'off' else 'index.html')}")
    return 0


def _compile_only(python: Python, args: argparse.Namespace, preview: str | None, folder: Path) -> None:
    if args.scheme:
        raise InputError(f"--scheme needs a model that generates text, and --target {' or '.join(CHIPS)}")
    with progress("Building the model from its config"):
        remote = Remote(
            "weightless.dump:DryRun", args.model, args.engine_flags, preview, folder, python=python
        )
    with remote, progress("Tracing and compiling"):
        remote.call("compile")


def _dump_ours(python: Python, args: argparse.Namespace, question: Question, folder: Folder) -> None:
    """Only a real capture shows what is inside attention and the experts, and what stock launches."""
    python = python.with_env({"ASCEND_COMPILE": "auto"})
    if question.chip not in CHIPS:
        _compile_only(python, args, question.chip, folder.path)
        return
    question = dataclasses.replace(question, dump_dir=folder.path, wants_sources=True)
    try:
        with (
            progress("Starting vllm-ascend on the null NPU, alone and with us"),
            counting.count(python, args.model, args.engine_flags, question) as counted,
        ):
            counted.ours.call("write_dump", counted.steps, counted.stock.call("timeline", "Stock"))
    except NoDecodeStep:
        print("This model has no decode step, so the dump has no count of stock's.", file=sys.stderr)
        _compile_only(python, args, None, folder.path)


def _count_stock(python: Python, args: argparse.Namespace, question: Question, folder: Folder) -> None:
    with (
        progress("Starting vllm-ascend alone on the null NPU"),
        counting.counted_engine(python, args.model, args.engine_flags, question, "off") as engine,
    ):
        steps = counting.steps_of(engine, "without ascend-compile")
        length = engine.call("describe").tokens_per_request
    folder.clear()
    by_batch = {(n * length, n): step for n, step in steps.items()}
    Report.of_stock(args.model, f"Ascend {question.chip}", by_batch).write(folder.path)


def _print(report: Report) -> None:
    print(f"{report.model} on {report.device}" + ", under vllm-ascend alone" * report.is_stock)
    if report.caveat:
        print(report.caveat)
    if report.steps:
        print("\nA decode step. Launches are counted on the null NPU, and times are estimates:\n")
        print_steps(report.steps)
    elif report.pieces and not report.device.startswith("Ascend"):
        print(
            f"Launches in the compiled pieces: {report.launches.before} before, {report.launches.after} after"
        )
    if report.pieces or report.remarks:
        _print_remarks(report)
    elif not report.is_stock:
        print("Nothing was compiled: the level is 0, the mode is NONE, or vLLM does not compile this model.")
    for setting in report.settings:
        if setting.reason and setting.requested is not None:
            print(f"{setting.name}={setting.requested} became {setting.effective}: {setting.reason}")


def _print_remarks(report: Report) -> None:
    counts = report.count("fused", lambda remark: [(remark.rule, remark.kernel, remark.is_kept)])
    for title, is_kept in ("Fused", False), ("Kept, since the model runs each as one kernel already", True):
        found = [(rule, kernel, n) for (rule, kernel, kept), n in counts.most_common() if kept == is_kept]
        if found or not is_kept:
            print(f"\n{title}" + ("" if found else " nothing"))
        for rule, kernel, count in found:
            print(f"{count:6} x {rule}" + f" ({kernel})" * bool(kernel))
    missed = misses(report)
    print("\nMissed, the costliest first" if missed else "\nMissed nothing")
    for miss in missed[:_MOST_MISSES]:
        print(f"{miss.count:6} x {miss.rule}" + (f" at {miss.source}" if miss.source else "") + _price(miss))
        print(*(f"{'':9}{line}" for line in (miss.reason, miss.advice) if line), sep="\n")
    if len(missed) > _MOST_MISSES:
        print(f"{'':9}The page has {len(missed) - _MOST_MISSES} more.")
    for inside in dict.fromkeys(each.inside for each in report.opaque):
        left = sum(each.count for each in report.opaque if each.inside == inside)
        print(f"{left} launches a step stay inside {inside}. The report's `opaque` says why.")


def _price(miss: Miss) -> str:
    launches = f", costing {miss.cost} launches" if miss.cost else ""
    if not miss.cost_us:
        return launches
    small = CURVES["elementwise"]  # most of what a fusion removes
    ends = f"{miss.cost_us * small.low:.0f} to {miss.cost_us * small.high:.0f}"
    return f"{launches}, or an estimated {miss.cost_us:.0f} us ({ends}) a step"
