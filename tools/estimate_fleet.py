"""Prints the README's table for this vllm-ascend: today's models, with their tutorials' flags.

tools/run stable|npu python -m tools.estimate_fleet [NAME ...] [--results FOLDER]
"""

import argparse
import importlib.metadata
import json
import shlex
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_compile.cli.step_tables import milliseconds, step_time
from ascend_compile.standin import settings
from ascend_compile.timing.step import DecodeStep, compare
from tools.null_npu.counting import Setup, count, run_on_chip
from tools.null_npu.families import FAMILIES

_DECODE_ONLY = "-cc.cudagraph_mode=FULL_DECODE_ONLY"
_OVERLAP = {"multistream_overlap_shared_expert": True}
_FLASHCOMM = {"enable_flashcomm1": True}
_W8A8 = "W8A8_DYNAMIC"


@dataclass(frozen=True)
class Deployment:
    """The flags are those of the tutorial's line for that chip that bear on a step."""

    family: str
    how: str
    setup: Setup

    @property
    def title(self) -> str:
        return f"{FAMILIES[self.family].title}, {self.how}, {self.setup.chip}"

    @property
    def untuned(self) -> Setup:
        """Without the flags that only tune: the graphs' mode and sizes, and vllm-ascend's own switches."""
        tuning = "-cc.", "--additional-config"
        return replace(self.setup, flags=[flag for flag in self.setup.flags if not flag.startswith(tuning)])


def _deployment(
    family: str, how: str, chip: str, flags: str, scheme: str | None = None, **configs: object
) -> Deployment:
    given = [f"--{name}-config={json.dumps(config)}" for name, config in configs.items()]
    return Deployment(
        family, how, Setup(FAMILIES[family].real(), chip, [*shlex.split(flags), *given], scheme)
    )


def _drafts(method: str, count: int, is_eager: bool = True) -> dict[str, object]:
    return {"method": method, "num_speculative_tokens": count, "enforce_eager": is_eager}


_ROWS = [
    _deployment(
        "deepseek-v4", "W8A8, TP8, DSpark", "A2",
        f"-tp 8 -ep --max-model-len 800000 --max-num-batched-tokens 8192 --max-num-seqs 32 --block-size 128 "
        f"--attention_config.indexer_kv_dtype int8 {_DECODE_ONLY}", _W8A8, speculative=_drafts("dspark", 7),
    ),
    _deployment(
        "glm-5.2", "W8A8, DP4, TP8, MTP", "A2",
        "-dp 4 -tp 8 -ep --max-model-len 135000 --max-num-batched-tokens 8192 --max-num-seqs 128 "
        f"--kv-cache-dtype int8 --attention_config.indexer_kv_dtype int8 {_DECODE_ONLY}", _W8A8,
        speculative=_drafts("mtp", 3), additional=_OVERLAP | _FLASHCOMM,
    ),
    _deployment(
        "kimi-k3", "W4A8, DP8, TP8", "A2",
        f"-dp 8 -tp 8 -ep --max-model-len 262144 -cc.cudagraph_capture_sizes=[1,2,4,8] {_DECODE_ONLY}",
        "W4A8_DYNAMIC",
    ),
    _deployment(
        "minimax-m3", "DP2, TP8", "A3",
        f"-dp 2 -tp 8 -ep --max-model-len 133000 --max-num-seqs 16 {_DECODE_ONLY}",
        additional={
            **_OVERLAP, **_FLASHCOMM, "weight_nz_mode": 2,
            "ascend_compilation_config": {"fuse_norm_quant": False}
        },
    ),
    _deployment(
        "qwen3.6-35b", "W8A8, TP2, MTP", "A3",
        "-tp 2 -ep --max-model-len 135168 --max-num-batched-tokens 4096 --max-num-seqs 128", _W8A8,
        speculative=_drafts("mtp", 3, is_eager=False), additional=_OVERLAP,
    ),
    _deployment(
        "qwen3.6-27b", "W8A8, TP2, MTP", "A3",
        f"-tp 2 --max-model-len 262144 --max-num-batched-tokens 16384 --max-num-seqs 32 {_DECODE_ONLY}",
        _W8A8, speculative=_drafts("mtp", 3, is_eager=False),
    ),
    _deployment(
        "qwen3-vl", "text, TP2", "A3",
        f"-tp 2 -ep --max-model-len 32768 --max-num-batched-tokens 16384 --max-num-seqs 32 {_DECODE_ONLY}",
        additional={"enable_fused_mc2": 1},
    ),
    _deployment("gemma-4", "text, TP4", "A2", f"-tp 4 --max-model-len 32768 {_DECODE_ONLY}"),
]  # fmt: skip
DEPLOYMENTS = {row.family: row for row in _ROWS}


def steps_of(name: str, results: Path) -> list[DecodeStep]:
    """Stock's and ours."""
    setup = DEPLOYMENTS[name].setup
    kept = {choice: results / f"{name}-{choice}.json" for choice in ("off", "auto")}
    if setup.chip != settings.chip() and not all(map(Path.exists, kept.values())):
        run_on_chip(setup.chip, "tools.estimate_fleet", name, f"--results={results}")
    return [count(setup, choice, path)[0] for choice, path in kept.items()]


def launches_in_the_readme(name: str) -> list[int]:
    """Stock's and ours, from the table under this vllm-ascend's version."""
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    table = readme.partition(f"| vllm-ascend {importlib.metadata.version('vllm-ascend')} |")[2]
    cells = table.partition(f"| {DEPLOYMENTS[name].title} |")[2].split("|")
    return [int(cell.replace(",", "")) for cell in cells[:2]]


def row(name: str, theirs: DecodeStep, ours: DecodeStep) -> str:
    both = compare(8, 8, theirs, ours)
    cells = [
        DEPLOYMENTS[name].title,
        *(f"{side.launches:,}" for side in (theirs, ours)),
        step_time(theirs),
        f"{milliseconds(both.saved_us, both.saved_range_us)}, or {both.saved_us / theirs.step_us:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(DEPLOYMENTS)}")
    parser.add_argument("--results", type=Path, help="keeps each engine's result, and reuses what is there")
    args = parser.parse_args()
    if unknown := set(args.names) - DEPLOYMENTS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    release = importlib.metadata.version("vllm-ascend")
    print(f"| vllm-ascend {release} | Launches, stock | Ours | Estimated ms, stock | Estimated ms saved |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or DEPLOYMENTS:
            print(row(name, *steps_of(name, args.results or Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
