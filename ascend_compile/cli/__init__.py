"""The `ascend-compile` command. `main` is the entry point.

Each subcommand is a module, or a folder with a `command` module, that has `add_arguments` and `run`. Its
docstring is its help. `estimate`, for one, has `counting` start two engines through `remote`, each in a
process of its own, and prints their steps with `step_tables`. No command imports vLLM to show its help.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ascend_compile.cli import diff, dump, estimate, profile, upstream
from ascend_compile.cli.bench import command as bench
from ascend_compile.cli.doctor import command as doctor
from ascend_compile.cli.plan import command as plan
from ascend_compile.cli.verify import command as verify
from ascend_compile.files import InputError

_DESCRIPTION = (
    "The `ascend-compile` command. It exits with 0 for good, 1 for a finding, and 2 for bad usage or input."
)
_EXTRAS = {
    "vllm": "vLLM: install vllm-ascend by its own guide, or ascend-compile[host]",
    **dict.fromkeys(
        ("depyf", "griffe", "packaging", "prometheus_client", "psutil", "pygraphviz", "rich"),
        "ascend-compile[tools]",
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ascend-compile", description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('ascend-compile')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in estimate, profile, dump, diff, verify, plan, bench, upstream, doctor:
        name = command.__name__.split(".")[2]
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        subparser.add_argument("--json", action="store_true", help="print JSON")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[1:3] == ["vllm", "serve"]:  # a whole command was pasted
        del words[1:3]
    args, unknown = parser.parse_known_args(words)
    args.engine_flags = unknown
    if args.engine_flags and "model" not in args:
        parser.error(f"unrecognized arguments: {' '.join(args.engine_flags)}")
    try:
        return int(args.run(args))
    except InputError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        message = f"{error.name} is not installed. This command needs {_EXTRAS[error.name]}"
    except KeyboardInterrupt:
        return 130
    print(f"ascend-compile: {message}", file=sys.stderr)
    return 2
