"""Say where a real server's time goes, and what we would save, from the output of torch_npu's profiler."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from ascend_compile.cli.terminal import print_table, progress_bar
from ascend_compile.files import Json
from ascend_compile.profiles.findings import Findings, examine
from ascend_compile.profiles.reading import Profile, files_in, read_profiles
from ascend_compile.report import Report
from ascend_compile.timing.step import WAITING, StepPart
from ascend_compile.timing.timeline import Timeline
from ascend_compile.viewer.folder import Folder

FORMAT = 1
_MOST_KERNELS = 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="a rank's folder, a folder of ranks, or a kernel_details.csv"
    )
    parser.add_argument("--against", type=Path, metavar="PATH", help="another profile, to compare with")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write the timeline's page there")


def run(args: argparse.Namespace) -> int:
    folder = args.out and Folder(args.out.expanduser().absolute())
    ranks = [*map(examine, profiles_in(args.path))]
    shown, other = _slowest(ranks), args.against and _slowest([*map(examine, profiles_in(args.against))])
    if folder:
        _write_page(folder, [other, shown] if other else [shown])
    if args.json:
        brief = ("name", "device_us", "waiting_for_host_us", "waiting_for_ranks_us")
        more: Json = {"ranks": [{name: getattr(each, name) for name in brief} for each in ranks]}
        more |= {"against": dataclasses.asdict(other)} if other else {}
        print(json.dumps({"format": FORMAT, **dataclasses.asdict(shown), **more}, indent=1))
        return 0
    if len(ranks) > 1:
        _print_ranks(ranks)
    _print(shown)
    if other:
        _print_comparison(shown, other)
    if folder:
        print(f"\n{folder.path / 'index.html'}")
    return 0


def profiles_in(path: Path) -> Iterator[Profile]:
    for file in files_in(path.expanduser()):
        with progress_bar(f"Reading {file}", file.stat().st_size) as reached:
            found = read_profiles(file, reached)
        yield from found


def _slowest(ranks: Sequence[Findings]) -> Findings:
    """The rank that waits least for the others sets the pace."""
    return min(ranks, key=lambda rank: rank.waiting_for_ranks_us / rank.steps)


def _write_page(folder: Folder, shown: Sequence[Findings]) -> None:
    from ascend_compile.viewer.page import render

    def timeline(rank: Findings) -> Timeline:
        kinds = rank.kinds | {WAITING: StepPart(0, rank.waiting_for_host_us)}
        each = {
            kind: StepPart(round(x.launches / rank.steps), x.us / rank.steps) for kind, x in kinds.items()
        }
        return Timeline(rank.name, True, rank.layer, each)

    report = Report("Measured by torch_npu's profiler", shown[-1].name, timelines=[*map(timeline, shown)])
    folder.write_page(render(report, [], []))


def _ms(us: float) -> str:
    return f"{us / 1000:,.3f}"


def _print_ranks(ranks: Sequence[Findings]) -> None:
    rows = [
        (x.name, *(_ms(us / x.steps) for us in (x.device_us, x.waiting_for_ranks_us, x.waiting_for_host_us)))
        for x in ranks
    ]
    print_table(
        [("Rank, and its ms a step", "In kernels", "Of that, waiting for ranks", WAITING.capitalize()), *rows]
    )
    print("\nThe rest is about the rank that waits least for the others, since it sets the pace.\n")


def _print(rank: Findings) -> None:
    steps, whole = rank.steps, rank.device_us + rank.waiting_for_host_us or 1

    def row(title: str, launches: int, us: float) -> tuple[str, ...]:
        return title, f"{launches / steps:,.0f}" if launches else "", _ms(us / steps), f"{us / whole:.1%}"

    in_a_layer = sum(bar.kind != "call" for bar in rank.layer)
    layer = f" A layer of {in_a_layer} launches occurs {rank.layers:,} times." if rank.layers else ""
    print(f"{rank.name}: {rank.launches:,} launches in {steps:,} step{'s' * (steps != 1)}.{layer}\n")
    rows: list[tuple[str, ...]] = [("Measured, in a step", "Launches", "ms", "Share")]
    for kind, part in rank.kinds.items():
        rows.append(row(kind, part.launches, part.us))
        waits = rank.waiting_for_ranks.items() if kind == "collectives" else ()
        rows += [row(f"  {name}, waiting for other ranks", 0, us) for name, us in waits if us]
    rows.append(row(WAITING, 0, rank.waiting_for_host_us))
    if rank.outside_graphs:
        rows.append(
            row("(outside graphs, of all kinds)", rank.outside_graphs.launches, rank.outside_graphs.us)
        )
    print_table(rows)
    if rank.is_ours:
        print("\nThis server runs ascend-compile already. `--against` compares it with a stock one.")
    elif rank.savings:
        print("\nThe most that we would save in a step, since a profile shows no dependencies:\n")
        basis = {False: "this device's times", True: "modelled"}
        rows = [(*row(each.rule, each.launches, each.us), basis[each.is_modelled]) for each in rank.savings]
        print_table([("Rule", "Launches", "ms", "Share", "Basis"), *rows], text=(0, 4))
    else:
        print("\nThis profile shows nothing that we would remove.")
    lacking = ["The file does not say what ran in graphs; profiler level 1 would."] * (
        not rank.outside_graphs
    )
    for note in *rank.notes, *lacking:
        print(note)


def _print_comparison(rank: Findings, other: Findings) -> None:
    def per_step(name: str) -> list[float]:
        parts = [(side.kernels.get(name, StepPart()), side.steps) for side in (other, rank)]
        return [*(x.launches / steps for x, steps in parts), *(x.us / steps for x, steps in parts)]

    found = {name: per_step(name) for name in other.kernels | rank.kernels}
    ranked = sorted(found.items(), key=lambda item: -abs(item[1][3] - item[1][2]))[:_MOST_KERNELS]
    ranked.append(("All kernels", [*map(sum, zip(*found.values(), strict=True))]))
    rows = [
        (name, f"{a:,.1f}", f"{b:,.1f}", _ms(old), _ms(new), f"{(new - old) / 1000:+,.3f}")
        for name, (a, b, old, new) in ranked
    ]
    print(f"\nA step against one of {other.name}, the largest changes first:\n")
    print_table([("Kernel", "Launches there", "here", "ms there", "here", "Change"), *rows])
