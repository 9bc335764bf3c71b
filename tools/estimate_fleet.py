"""Prints the README's table for this vllm-ascend: today's models, with their tutorials' flags.

tools/run stable|npu python -m tools.estimate_fleet [NAME ...] [--results FOLDER] [--whole-step]
"""

import argparse
import importlib.metadata
import json
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_compile.cli.step_tables import milliseconds, step_time
from ascend_compile.standin import settings
from ascend_compile.timing.chips import CHIPS, Chip
from ascend_compile.timing.step import DecodeStep, compare, estimate_step
from ascend_compile.timing.trace import Stretch, TraceEntry
from ascend_compile.timing.work import kind_of
from tools.null_npu.counting import Batch, Setup, count, run_on_chip, traces
from tools.null_npu.families import FAMILIES

_DECODE_ONLY = "-cc.cudagraph_mode=FULL_DECODE_ONLY"
_OVERLAP = {"multistream_overlap_shared_expert": True}
_FLASHCOMM = {"enable_flashcomm1": True}
_W8A8 = "W8A8_DYNAMIC"
_BATCHES = Batch(), Batch(prompt=200)
_LEVERS = "overlap", "merge_collectives", "routed_rows"
_OF_THE_README = "Launches, stock", "Ours", "Estimated ms, stock", "Estimated ms saved"
_OF_THE_WHOLE_STEP = (
    *(f"`{rule}`" for rule in ("prefetch", *_LEVERS)),
    *("GB prefetched", "Collectives", "Untuned"),
)
_OF_THE_CPU = (
    *("Decode: outside graphs", "Before the forward", "After it"),
    *("With a prompt: outside graphs", "From the forward on", "Estimated ms"),
)


@dataclass(frozen=True)
class Deployment:
    """The flags are those of the tutorial's line for that chip that bear on a step."""

    family: str
    how: str
    setup: Setup

    @property
    def title(self) -> str:
        return f"{FAMILIES[self.family].title}, {self.how}, {self.setup.chip}"

    def setup_of(self, side: str) -> Setup:
        """The flags that only tune are the graphs' mode and sizes, and vllm-ascend's own switches."""
        flags, tuning = self.setup.flags, ("-cc.", "--additional-config")
        if side == "untuned":
            flags = [flag for flag in flags if not flag.startswith(tuning)]
        without = [f"-cc.inductor_compile_config.ascend_compile.disable={side}"] * (side in _LEVERS)
        return replace(self.setup, flags=[*flags, *without])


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


def steps_of(name: str, results: Path, sides: Sequence[str] = ("off", "auto")) -> list[list[DecodeStep]]:
    """For each side, a decode step and one with a prompt.

    The side `untuned` is ours with no tuning flag, and one that is named after a rule is ours without it.
    """
    row, kept = DEPLOYMENTS[name], {side: results / f"{name}-{side}.json" for side in sides}
    if row.setup.chip != settings.chip() and not all(map(Path.exists, kept.values())):
        more = ["--whole-step"] * (len({*sides} - {"off", "auto"}) > 0)
        run_on_chip(row.setup.chip, "tools.estimate_fleet", name, f"--results={results}", *more)
    return [
        count(row.setup_of(side), "off" if side == "off" else "auto", path, _BATCHES)
        for side, path in kept.items()
    ]


def launches_in_the_readme(name: str) -> list[int]:
    """Stock's and ours, from the table under this vllm-ascend's version."""
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    table = readme.partition(f"| vllm-ascend {importlib.metadata.version('vllm-ascend')} |")[2]
    cells = table.partition(f"| {DEPLOYMENTS[name].title} |")[2].split("|")
    return [int(cell.replace(",", "")) for cell in cells[:2]]


def row(name: str, results: Path) -> str:
    (theirs, _), (ours, _) = steps_of(name, results)
    both = compare(8, 8, theirs, ours)
    cells = [
        DEPLOYMENTS[name].title,
        *(f"{side.launches:,}" for side in (theirs, ours)),
        step_time(theirs),
        f"{milliseconds(both.saved_us, both.saved_range_us)}, or {both.saved_us / theirs.step_us:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def _levers_used(name: str, results: Path) -> set[str]:
    """Only these are worth an engine without them."""

    def launches(side: str) -> list[TraceEntry]:
        trace = traces(DEPLOYMENTS[name].setup, side, results / f"{name}-{side}.json", _BATCHES)[0]
        return [x for stretch in trace for x in stretch.entries if x.action == "launch"]

    def on_hccls_streams(entries: Sequence[TraceEntry]) -> int:
        streams = {x.stream for x in entries if x.name.startswith("Hccl")}
        return sum(x.stream in streams for x in entries)

    theirs, ours = launches("off"), launches("auto")
    signs = (
        "With overlap" in (results / f"{name}-auto.log").read_text(),
        on_hccls_streams(ours) < on_hccls_streams(theirs),
        any(x.name.startswith("triton:routed_") for x in ours),
    )
    return {rule for rule, is_used in zip(_LEVERS, signs, strict=True) if is_used}


def whole_step_row(name: str, results: Path) -> str:
    (theirs, _), (ours, _), (untuned, _) = steps_of(name, results, ("off", "auto", "untuned"))
    trace = traces(DEPLOYMENTS[name].setup, "auto", results / f"{name}-auto.json", _BATCHES)[0]
    chip, entries = CHIPS[DEPLOYMENTS[name].setup.chip], [(x, y.count) for y in trace for x in y.entries]
    fetches = [(x.stream, n * x.operands[0].nbytes) for x, n in entries if kind_of(x.name) == "prefetch"]
    streams = {stream for stream, _ in fetches}
    without = [replace(each, entries=[x for x in each.entries if x.stream not in streams]) for each in trace]
    used = _levers_used(name, results)
    others = {rule: steps_of(name, results, [rule])[0][0] if rule in used else ours for rule in _LEVERS}
    cells = [
        FAMILIES[name].title,
        *(
            f"{(step.step_us - ours.step_us) / theirs.step_us:.1%}"
            for step in (estimate_step(without, chip), *others.values())
        ),
        f"{sum(nbytes for _, nbytes in fetches) / 1e9:.1f}",
        f"{theirs.kinds['collectives'].launches}/{ours.kinds['collectives'].launches}",
        f"{1 - untuned.step_us / theirs.step_us:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def _if_launches_were_free(trace: Sequence[Stretch], chip: Chip, before: bool) -> str:
    """The share of a step that would go, if those before the first replay, or after it, took no CPU."""
    calls = [x for each in trace for x in each.entries if x.action == "call"]
    first = next((x.call for x in calls if x.name == "replay"), 0)

    def is_free(x: TraceEntry) -> bool:
        return (x.action, x.name) == ("call", "launch") and (x.call < first) == before

    freed = [replace(each, entries=[x for x in each.entries if not is_free(x)]) for each in trace]
    return f"{1 - estimate_step(freed, chip).step_us / estimate_step(trace, chip).step_us:.1%}"


def cpu_row(name: str, results: Path) -> str:
    sides, chip = ("off", "auto", "untuned"), CHIPS[DEPLOYMENTS[name].setup.chip]
    (theirs, theirs_mixed), (ours, _), (_, mixed) = steps_of(name, results, sides)
    decode, with_a_prompt = (
        traces(DEPLOYMENTS[name].setup, "auto", results / f"{name}-{side}.json", _BATCHES)[batch]
        for batch, side in enumerate(sides[1:])
    )
    cells = [
        FAMILIES[name].title,
        f"{theirs.uncaptured}/{ours.uncaptured}",
        *(_if_launches_were_free(decode, chip, before) for before in (True, False)),
        f"{theirs_mixed.uncaptured:,}/{mixed.uncaptured:,}",
        _if_launches_were_free(with_a_prompt, chip, before=False),
        f"{theirs_mixed.step_us / 1000:.0f}/{mixed.step_us / 1000:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(DEPLOYMENTS)}")
    parser.add_argument("--results", type=Path, help="keeps each engine's result, and reuses what is there")
    parser.add_argument("--whole-step", action="store_true", help="the tables of docs/whole-step.md instead")
    args = parser.parse_args()
    if unknown := set(args.names) - DEPLOYMENTS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    release = importlib.metadata.version("vllm-ascend")
    of_the_whole_step = {_OF_THE_WHOLE_STEP: whole_step_row, _OF_THE_CPU: cpu_row}
    with tempfile.TemporaryDirectory() as scratch:
        for columns, row_of in (of_the_whole_step if args.whole_step else {_OF_THE_README: row}).items():
            print(
                f"\n| vllm-ascend {release} | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|"
            )
            for name in args.names or DEPLOYMENTS:
                print(row_of(name, args.results or Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
