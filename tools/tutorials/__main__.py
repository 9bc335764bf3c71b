"""Estimates each distinct `vllm serve` line of the maintained tutorials, and says which give a table.

tools/run npu python -m tools.tutorials [PAGE ...] [--results FOLDER]
"""

import argparse
import json
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ascend_compile.files import write_atomically
from ascend_compile.standin import settings
from ascend_compile.timing.chips import CHIPS
from tools.forked import ForkedError
from tools.null_npu.counting import Setup, count, run_on_chip
from tools.null_npu.families import FAMILIES
from tools.tutorials.lines import Line, lines_of
from tools.vendor_source import source_of_vllm_ascend

PAGES = {
    "DeepSeek-V4-Flash": "deepseek-v4",
    "GLM5.2": "glm-5.2",
    "Kimi-K3": "kimi-k3",
    "MiniMax-M3": "minimax-m3",
    "Qwen3.5-397B-A17B": "qwen3.5-397b",
    "Qwen3.6-35B-A3B": "qwen3.6-35b",
    "Qwen3-VL-30B-A3B-Instruct": "qwen3-vl",
    "Gemma4": "gemma-4",
}
"""The maintained tutorials whose model's config we have."""
_BEAR_ON_A_STEP = "VLLM_ASCEND_", "VLLM_ALLOW_"
_OF_ONE_NODE = re.compile(
    r"--(host|port|headless|served-model-name|api-server-count|node-rank|master-|profiler"
    r"|data-parallel-(rank|start-rank|address|rpc-port))"
)


def distinct_lines(pages: Sequence[str]) -> Iterator[tuple[str, Setup]]:
    """Lines are the same if they differ only in their node's names and numbers."""
    folder, seen = source_of_vllm_ascend() / "docs/source/tutorials/models", set[object]()
    for page in pages:
        text = (folder / f"{page}.md").read_text()
        for line in lines_of(text):
            setup, groups = _as_setup(PAGES[page], line), re.split(r" (?=--)", " ".join(line.flags))
            own = (re.sub(r".*(kv_(?:producer|consumer|both)).*|\s", r"\1", x, flags=re.S) for x in groups)
            key = page, setup.chip, frozenset(x for x in own if not _OF_ONE_NODE.match(x))
            if key not in seen:
                seen.add(key)
                yield f"{page}-{line.number}", setup


def _as_setup(family: str, line: Line) -> Setup:
    flags = list(line.flags)
    if (
        "--speculative-config" in flags
        and '"model"' in flags[(at := flags.index("--speculative-config")) + 1]
    ):
        del flags[at : at + 2]  # a drafter of its own, whose config we lack
    is_quantised = "ascend" in flags or family == "kimi-k3"  # whose only checkpoint for these chips is W4A8
    is_w4a8 = "w4a8" in line.model.lower() or family == "kimi-k3"
    scheme = ("W4A8_DYNAMIC" if is_w4a8 else "W8A8_DYNAMIC") if is_quantised else None
    exported = {name: value for name, value in line.exported.items() if name.startswith(_BEAR_ON_A_STEP)}
    return Setup(FAMILIES[family].real(), line.chip or "A2", flags, scheme, exported)


def outcome(name: str, setup: Setup, results: Path) -> str:
    if setup.chip not in CHIPS:
        return f"refused: the stand-in does not play the {setup.chip}"
    if not (kept := results / f"{name}.json").exists():
        start = time.perf_counter()
        try:
            steps = [count(setup, choice, results / f"{name}-{choice}.json")[0] for choice in ("off", "auto")]
            text = f"table: {steps[0].launches} launches for stock, and {steps[1].launches} for us"
        except ForkedError as error:
            write_atomically(results / f"{name}.log", str(error))
            causes = re.findall(r"^[\w.]*(?:Error|Exception)\b.*|null NPU: .*", str(error), re.M)
            text = f"refused: {(causes or [str(error).splitlines()[-1]])[-1][:200]}"
        write_atomically(kept, json.dumps(f"{text} ({time.perf_counter() - start:.0f} s)"))
    return str(json.loads(kept.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", nargs="*", metavar="PAGE", help=f"all by default: {', '.join(PAGES)}")
    parser.add_argument(
        "--results", type=Path, help="keeps each line's result and log, and reuses what is there"
    )
    parser.add_argument("--only-count", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.pages) - PAGES.keys():
        parser.error(f"unknown pages: {', '.join(sorted(unknown))}")
    lines = dict(distinct_lines(args.pages or list(PAGES)))
    with tempfile.TemporaryDirectory() as scratch:
        results = args.results or Path(scratch)
        for name, setup in lines.items():
            if setup.chip == settings.chip():
                print(f"{name} ({setup.chip}): {outcome(name, setup, results)}", flush=True)
        if not args.only_count:
            for chip in {x.chip for x in lines.values()} & CHIPS.keys() - {settings.chip()}:
                again = *args.pages, f"--results={results}", "--only-count"
                run_on_chip(chip, "tools.tutorials", *again, quietly=False)
            outcomes = Counter(
                (x.chip, outcome(name, x, results).partition(":")[0]) for name, x in lines.items()
            )
            print(*(f"{chip}, {kind}: {n}" for (chip, kind), n in sorted(outcomes.items())), sep="\n")


if __name__ == "__main__":
    main()
