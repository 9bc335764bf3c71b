"""The `ascend-compile` command. It exits with 0 for good, 1 for a finding, and 2 for bad usage or input."""

import argparse
import sys
from collections.abc import Sequence

from ascend_compile.cli import doctor, plan


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ascend-compile", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in doctor, plan:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(arguments)
    try:
        return int(args.run(args))
    except (plan.TrafficError, doctor.OptionError) as error:
        print(f"ascend-compile: {error}", file=sys.stderr)
        return 2
