"""Pick the capture sizes that pad observed traffic least."""

import argparse
import csv
import http.client
import json
import math
import sys
import textwrap
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ascend_compile.cli import sizes_flag
from ascend_compile.cli.plan.traffic import Traffic, TrafficError, parse_traffic
from ascend_compile.cli.terminal import print_table
from ascend_compile.files import Json
from ascend_compile.graph_capture.size_planner import least_padding, padding

FORMAT = 1
_MAX_BYTES = 16 << 20
_MAX_SIZE = 8192
_VLLM_DEFAULT_SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traffic",
        help="a /metrics URL, a saved scrape, the log of a server with --cudagraph-metrics, a CSV with the "
        "columns batch_size and count, or - for stdin",
    )
    parser.add_argument(
        "--budget", type=_size, default=12, metavar="N", help="how many sizes to capture (default: 12)"
    )
    parser.add_argument(
        "--max-size",
        type=_size,
        default=512,
        metavar="TOKENS",
        help="the largest size, which sets graph memory (default: 512)",
    )
    parser.add_argument(
        "--decode-only", action="store_true", help="the server runs with cudagraph_mode FULL_DECODE_ONLY"
    )
    parser.add_argument("--max-num-seqs", type=_size, metavar="N", help="the server's flag of that name")
    parser.add_argument(
        "--draft-tokens",
        type=_size,
        metavar="N",
        help="the server's num_speculative_tokens (default: what a scrape or a log shows, or none)",
    )
    parser.add_argument(
        "--multiple-of", type=_size, default=1, metavar="N", help="the ranks, with sequence parallelism"
    )
    parser.add_argument(
        "--current",
        type=_sizes,
        metavar="1,2,4",
        help="the sizes to compare with, in tokens (default: vLLM's)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        traffic = parse_traffic(_read(args.traffic))
    except (OSError, ValueError, csv.Error, http.client.HTTPException) as error:
        raise TrafficError(f"cannot use {args.traffic}: {error}") from error
    result = _plan(traffic, args)
    if args.json:
        print(json.dumps(result, indent=1))
    else:
        _print(result)
    return 0


def _plan(traffic: Traffic, args: argparse.Namespace) -> Json:
    per_request = 1 + (args.draft_tokens or traffic.draft_tokens or 0)
    multiple = math.lcm(args.multiple_of, per_request)
    fullest_decode = args.max_num_seqs * per_request if args.max_num_seqs else math.inf
    largest = args.max_size // multiple * multiple
    # Sizes are all that we know of a step, so one that a decode batch could have is taken for one.
    capturable = {
        size: steps
        for size, steps in traffic.steps.items()
        if not args.decode_only
        or (size <= fullest_decode and (traffic.is_estimated or size % per_request == 0))
    }
    if not capturable:
        raise TrafficError(
            f"no batch in {args.traffic} can be a decode step; check --max-num-seqs and --draft-tokens"
        )
    wanted = {size: steps for size, steps in capturable.items() if size <= largest}
    if not wanted:
        raise TrafficError(
            f"no batch in {args.traffic} fits {args.max_size} tokens, in sizes that are multiples of "
            f"{multiple}; raise --max-size"
        )
    if max(wanted) < fullest_decode <= largest:
        wanted[int(fullest_decode)] = 1  # a busier day must not fall out of the graphs
    sizes = least_padding(wanted, args.budget, multiple)
    requests = sorted({int(min(size, fullest_decode)) // per_request for size in sizes})
    steps = sum(traffic.steps.values()) + traffic.unsized
    flag = sizes_flag.of(None if args.decode_only else sizes, requests)
    return {
        "format": FORMAT,
        "sizes": sizes,
        "steps": steps,
        "before": _waste(capturable, steps, args.current or _default_sizes(fullest_decode)),
        "after": _waste(capturable, steps, sizes),
        "flag": f"-cc.cudagraph_mode=FULL_DECODE_ONLY {flag}" if args.decode_only else flag,
        "notes": list(_notes(traffic, args, has_prompt_sizes=sizes[-1] > fullest_decode)),
    }


def _default_sizes(fullest_decode: float) -> list[int]:
    """vllm-ascend ends vLLM's list at the fullest decode batch."""
    if fullest_decode == math.inf:
        return _VLLM_DEFAULT_SIZES
    return sorted({int(min(size, fullest_decode)) for size in _VLLM_DEFAULT_SIZES})


def _waste(capturable: Mapping[int, int], all_steps: int, sizes: Sequence[int]) -> Json:
    captured = {size: steps for size, steps in capturable.items() if size <= sizes[-1]}
    padded = padding(captured, sizes)
    return {
        "sizes": len(sizes),
        "padded_tokens": padded,
        "waste": padded and padded / (padded + sum(size * steps for size, steps in captured.items())),
        "uncaptured_steps": all_steps - sum(captured.values()),
    }


def _notes(traffic: Traffic, args: argparse.Namespace, has_prompt_sizes: bool) -> Iterator[str]:
    if has_prompt_sizes and not args.decode_only:
        yield (
            "The sizes above a full decode batch are for steps with a prompt. With expert parallelism they "
            "need a larger HCCL_BUFFSIZE, which the log of a server without this flag names."
        )
    if traffic.is_estimated:
        yield (
            "These figures are estimates: vLLM's own histogram only tells the range that each step's size "
            "was in. A server with ascend_compile records exact sizes."
        )
    if not args.max_num_seqs:
        yield "Give --max-num-seqs, so that the plan covers a full batch. vLLM drops decode sizes above it."
    if args.multiple_of > 1 and not args.draft_tokens and traffic.draft_tokens is None:
        yield "If the server speculates, give --draft-tokens: decode sizes count requests, not tokens."


def _print(result: Json) -> None:
    print(f"{result['steps']} steps observed. Waste is the share of padding in the captured steps' tokens.\n")
    rows = (
        [name, *(result[name] | {"waste": f"{result[name]['waste']:.1%}"}).values()]
        for name in ("before", "after")
    )
    print_table([("", "sizes", "padded tokens", "waste", "uncaptured steps"), *rows])
    for note in result["notes"]:
        print(f"\n{textwrap.fill(note, 110)}")
    print(f"\n{sizes_flag.ADVICE}:\n{result['flag']}")


def _read(source: str) -> str:
    if source == "-":
        data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    else:
        is_url = source.startswith(("http://", "https://"))
        with (
            urllib.request.urlopen(source, timeout=30)
            if is_url
            else Path(source).expanduser().open("rb") as file
        ):
            data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise TrafficError(
            f"it is larger than {_MAX_BYTES >> 20} MiB; of a log, give the end, as with `tail -c`"
        )
    # Only digits and known names count, so a stray byte in a log or a note does no harm.
    return data.decode(json.detect_encoding(data), errors="replace")


def _size(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= _MAX_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MAX_SIZE}")
    return int(text)


def _sizes(text: str) -> list[int]:
    return sorted({_size(part) for part in text.strip("[] ").split(",")})
