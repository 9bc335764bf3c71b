"""List what an upgrade of vLLM breaks in a plugin, release by release. Exits with 1 if anything does."""

import argparse
import dataclasses
import json
from pathlib import Path

from ascend_compile.cli.terminal import progress
from ascend_compile.files import InputError, Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a released version, a wheel, a source folder, or CHECKOUT@REF"
    parser.add_argument("--from", dest="start", required=True, metavar="A", help=kinds)
    parser.add_argument("--to", dest="end", required=True, metavar="B", help="the same")
    parser.add_argument(
        "--plugin",
        type=Path,
        default=Path(__file__).parents[1],
        metavar="PATH",
        help="a package, a project or a wheel (default: ascend_compile)",
    )
    parser.add_argument("--short", action="store_true", help="print the summary, without the findings")
    parser.add_argument("--direct", action="store_true", help="one step, without the releases between")
    parser.add_argument(
        "--run",
        dest="command",
        metavar="COMMAND",
        help="run this shell command at each step, in a fresh environment",
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the results of steps that --run has finished"
    )


def run(args: argparse.Namespace) -> int:
    from ascend_compile.upstream.analysis.modules import parse
    from ascend_compile.upstream.files import read_plugin
    from ascend_compile.upstream.releases import find_releases
    from ascend_compile.upstream.steps import Reading
    from ascend_compile.upstream.summary import as_markdown, summarise
    from ascend_compile.upstream.trials import Trials

    if args.resume and not args.command:
        raise InputError("--resume needs --run")
    path = args.plugin.expanduser().resolve()
    plugin, trials = read_plugin(path), args.command and Trials(path, args.command, args.resume)
    for name, source in plugin.items():  # before any download
        parse(name, source)
    releases, earlier = find_releases(args.start, args.end, args.direct), None
    steps: list[Json] = []
    for i, release in enumerate(releases, 1):
        undecided = (
            "" if release.version else ", whose version is unknown, so every branch of a version check counts"
        )
        with progress(f"[{i}/{len(releases)}] Reading vLLM {release.label}{undecided}"):
            reading = Reading(plugin, release, earlier)
        if earlier:
            findings = list(map(dataclasses.asdict, reading.findings_since(earlier)))
            steps.append({"from": earlier.label, "to": release.label, "findings": findings, "tests": None})
        if earlier and trials:
            with progress(f"[{i}/{len(releases)}] Running the tests"):
                steps[-1]["tests"] = dataclasses.asdict(trials.run(release))
        earlier = reading
    summary = summarise(path.name, steps)
    print(json.dumps(summary, indent=1) if args.json else as_markdown(summary, args.short))
    return summary["status"] == "breaking"
