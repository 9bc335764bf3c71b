"""Pick the capture sizes that pad observed traffic least."""

import argparse
import csv
import http.client
import json
import sys
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ascend_compile.cli import sizes_flag
from ascend_compile.cli.terminal import print_table
from ascend_compile.graph_capture.size_planner import least_padding, padding
from ascend_compile.graph_capture.traffic import TrafficError, parse_traffic

FORMAT = 1
_MAX_BYTES = 16 << 20
_MAX_SIZE = 8192
_VLLM_DEFAULT_SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traffic", help="a /metrics URL, a saved scrape, a CSV of batch sizes and counts, or - for stdin"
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
        "--multiple-of",
        type=_size,
        default=1,
        metavar="N",
        help="draft tokens + 1, or the ranks with sequence parallelism",
    )
    parser.add_argument(
        "--current",
        type=_sizes,
        default=_VLLM_DEFAULT_SIZES,
        metavar="1,2,4",
        help="the sizes to compare with (default: vLLM's)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        traffic = parse_traffic(_read(args.traffic))
    except (OSError, ValueError, csv.Error, http.client.HTTPException) as error:
        raise TrafficError(f"cannot use {args.traffic}: {error}") from error
    largest = args.max_size // args.multiple_of * args.multiple_of
    captured = {size: steps for size, steps in traffic.steps.items() if size <= largest}
    if not captured:
        raise TrafficError(f"every batch in {args.traffic} has more than {largest} tokens; raise --max-size")
    sizes = least_padding(captured, args.budget, args.multiple_of)
    result: dict[str, Any] = {
        "format": FORMAT,
        "sizes": sizes,
        "steps": sum(traffic.steps.values()) + traffic.unsized,
        "before": _waste(traffic.steps, traffic.unsized, args.current),
        "after": _waste(traffic.steps, traffic.unsized, sizes),
        "flag": sizes_flag.of(sizes),
    }
    if args.json:
        print(json.dumps(result, indent=1))
        return 0
    print(f"{result['steps']} steps observed\n")
    rows = (
        [name, *(result[name] | {"waste": f"{result[name]['waste']:.1%}"}).values()]
        for name in ("before", "after")
    )
    print_table([("", "sizes", "padded tokens", "waste", "uncaptured steps"), *rows])
    print(f"\n{sizes_flag.ADVICE}:\n{result['flag']}")
    return 0


def _waste(steps: Mapping[int, int], unsized: int, sizes: Sequence[int]) -> dict[str, Any]:
    padded = padding(steps, sizes)
    return {
        "sizes": len(sizes),
        "padded_tokens": padded,
        "waste": padded / (padded + sum(size * count for size, count in steps.items())),
        "uncaptured_steps": unsized + sum(count for size, count in steps.items() if size > sizes[-1]),
    }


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
        raise TrafficError(f"it is larger than {_MAX_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TrafficError("it is not UTF-8 text; save it as that") from error


def _size(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= _MAX_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MAX_SIZE}")
    return int(text)


def _sizes(text: str) -> list[int]:
    return sorted({_size(part) for part in text.strip("[] ").split(",")})
