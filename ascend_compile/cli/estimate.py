"""Estimate a step on an NPU, for vllm-ascend alone and with us, from a model's config alone."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from ascend_compile.cli import counting
from ascend_compile.cli.profile import profiles_in
from ascend_compile.cli.remote import add_model_argument
from ascend_compile.cli.step_tables import print_kinds, print_steps
from ascend_compile.cli.terminal import progress
from ascend_compile.files import InputError, as_type, read_versioned
from ascend_compile.platform.commands.flags import refuse_broken_folder
from ascend_compile.platform.commands.weightless.question import Deployment, Question
from ascend_compile.profiles.factors import factors_of
from ascend_compile.standin.environment import stand_in
from ascend_compile.timing.chips import CHIPS
from ascend_compile.timing.step import StepComparison

FORMAT = 1
_MOST_REQUESTS, _LONGEST_CONTEXT, _MOST_BATCHES = 4096, 1 << 24, 16
_MEMORY_GIB = 64


@dataclasses.dataclass(frozen=True)
class Estimate(Deployment):
    """What `estimate --json` prints, and `bench --estimate` reads."""

    model: str
    flags: list[str]
    chip: str
    context: int
    assumed_kernels: list[str]
    batches: list[StepComparison]
    prompt: int = 0
    factors: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Estimate":
        return as_type(cls, read_versioned(path, "result of `estimate`", FORMAT), str(path))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--target", type=str.upper, choices=CHIPS, default="A2", help="A2 is the 910B")
    parser.add_argument(
        "--batches",
        type=_batches,
        default=[1, 8, 32, 64],
        metavar="N,N",
        help="the requests in a step, on each data-parallel rank (default: 1,8,32,64)",
    )
    parser.add_argument(
        "--context",
        type=lambda text: _whole_number(text, _LONGEST_CONTEXT),
        default=counting.CONTEXT,
        metavar="N",
        help=f"the tokens that each request has so far (default: {counting.CONTEXT})",
    )
    parser.add_argument(
        "--prompt",
        type=lambda text: _whole_number(text, _LONGEST_CONTEXT),
        default=0,
        metavar="N",
        help="each step also holds a new request's prompt of N tokens",
    )
    parser.add_argument("--all-layers", action="store_true", help="run every layer, and not one of each kind")
    parser.add_argument(
        "--profile", type=Path, metavar="PATH", help="a profile from your NPU, whose times adjust the model's"
    )
    counting.add_scheme_argument(parser)


def run(args: argparse.Namespace) -> int:
    import rich  # noqa: F401  (the tables need it, so fail before the slow part)

    refuse_broken_folder(args.model)
    factors = factors_of(next(profiles_in(args.profile)), CHIPS[args.target]) if args.profile else {}
    if args.profile and not factors:
        raise InputError(f"{args.profile} gives no kernel's shapes; profile at level 1, as vllm-ascend does")
    question = Question(
        args.target, args.batches, args.context, args.all_layers, None, args.prompt, args.scheme, factors
    )
    with (
        stand_in(args.target) as python,
        progress("Counting the launches of vllm-ascend alone, and ours"),
        counting.count(python, args.model, args.engine_flags, question) as counted,
    ):
        result = Estimate(
            **vars(counted.facts),
            model=args.model,
            flags=args.engine_flags,
            chip=args.target,
            context=args.context,
            assumed_kernels=counted.ours.call("assumed_kernels"),
            batches=counted.steps,
            prompt=args.prompt,
            factors=factors,
        )
    if args.json:
        print(json.dumps({"format": FORMAT, **dataclasses.asdict(result)}, indent=1))
    else:
        _print(result, args.batches)
    return 0


def _print(result: Estimate, asked: Sequence[int]) -> None:
    ranks = f"each of {result.ranks} NPUs" if result.ranks > 1 else "one NPU"
    prompt = f" Each step also holds a prompt of {result.prompt:,} tokens." if result.prompt else ""
    print(
        f"{result.model} on {ranks} ({result.chip}), at -O{result.level} with "
        f"{result.cudagraph_mode} and {result.context:,} tokens of context.{prompt}\n"
        f"Stock is vllm-ascend {result.versions['vllm-ascend']} alone. "
        "Launches are counted on the null NPU. Times are estimates: nothing was measured.\n"
    )
    print_steps(result.batches)
    shown = min(result.batches, key=lambda step: abs(step.requests - 8))
    print(f"\nWhere the estimated time goes, at a batch of {shown.requests}:\n")
    print_kinds(shown)
    print("", *_notes(result, asked), sep="\n")


def _notes(result: Estimate, asked: Sequence[int]) -> list[str]:
    notes = [f"{each.name}={each.requested}: {each.reason}." for each in result.ignored]
    if result.layers_run < result.layers:
        notes.append(f"{result.layers_run} of the {result.layers} layers ran, with one of each kind.")
    if max(asked) > (most := result.batches[-1].requests):
        notes.append(f"No batch is larger than {most}, because of --max-num-seqs.")
    if result.tokens_per_request > 1:
        notes.append(f"A step includes the drafter, and checks {result.tokens_per_request} tokens a request.")
    if result.weights_gib > _MEMORY_GIB:
        notes.append(f"A rank's weights take {result.weights_gib} GiB, more than an NPU's {_MEMORY_GIB}.")
    if result.factors:
        scaled = ", ".join(f"{curve} by {factor:.2f}" for curve, factor in result.factors.items())
        notes.append(f"Your profile has scaled these kernels' times: {scaled}. The rest are modelled.")
    notes.append("Ours assumes that every kernel passes the start-up self-check on your NPU.")
    if assumed := result.assumed_kernels:
        notes.append(
            f"{len(assumed)} of them, such as {assumed[0]}, are generated or have never run on an NPU."
        )
    return [*notes, "The times leave out vLLM's own Python. docs/estimate.md has the method and its error."]


def _batches(text: str) -> list[int]:
    batches = sorted({_whole_number(part.strip(), _MOST_REQUESTS) for part in text.split(",")})
    if len(batches) > _MOST_BATCHES:
        raise argparse.ArgumentTypeError(f"{len(batches)} batch sizes are more than {_MOST_BATCHES}")
    return batches


def _whole_number(text: str, most: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number from 1 to {most:,}")
    return int(text)
