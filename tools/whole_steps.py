"""Holds the estimate of stock's whole step against published times, and prints the error.

tools/run npu python -m tools.whole_steps [--results FOLDER]
tools/run stable python -m tools.whole_steps --saving

Every second row is held out: nobody may look at it to choose a constant. Where a source names no chip, we
take an A2. We leave out steps that give no batch or ranks, that ran on a 310P, or whose drafter we lack.
"""

import argparse
import json
import shlex
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ascend_compile.standin import settings
from ascend_compile.timing.step import DecodeStep
from tools.null_npu.counting import Batch, Setup, count, run_on_chip
from tools.null_npu.families import FAMILIES, Config
from tools.null_npu.models import MODELS, fleet_folder

_DECODE_ONLY = "-cc.cudagraph_mode=FULL_DECODE_ONLY"
_THREE_DRAFTS = """--speculative-config='{"method": "mtp", "num_speculative_tokens": 3}'"""
_OVERLAP = """--additional-config='{"multistream_overlap_shared_expert": true, "weight_nz_mode": 2}'"""
_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "dtype": "bfloat16"}
_32B, _8B = (
    _QWEN3 | MODELS[f"qwen3-{size}"] | {"num_hidden_layers": n} for size, n in (("32b", 64), ("8b", 36))
)
_30B = _QWEN3 | MODELS["qwen3-moe"] | {
    "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144,
}  # fmt: skip
_MINIMAX_M2 = {
    "architectures": ["MiniMaxM2ForCausalLM"], "model_type": "minimax_m2", "num_hidden_layers": 62,
    "hidden_size": 3072, "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128,
    "rotary_dim": 64, "num_local_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 1536,
    "vocab_size": 200064, "scoring_func": "sigmoid", "use_routing_bias": True, "dtype": "bfloat16",
}  # fmt: skip


def _whole(name: str, **sizes: object) -> Config:
    config = json.loads((fleet_folder(name) / "config.json").read_text())
    return {key: value for key, value in (config | sizes).items() if not key.startswith("index_")}


_GLM = _whole(
    "glm-4.7", num_hidden_layers=92, n_routed_experts=160, first_k_dense_replace=3, vocab_size=151552
)
_DEEPSEEK = _whole(
    "deepseek-v3.2", architectures=["DeepseekV3ForCausalLM"], model_type="deepseek_v3", num_hidden_layers=61,
    n_routed_experts=256, n_group=8, topk_group=4, first_k_dense_replace=3, vocab_size=129280,
)  # fmt: skip


@dataclass(frozen=True)
class Published:
    """One server, and the milliseconds that each of its batches is said to take."""

    title: str
    source: str
    setup: Setup
    times: dict[Batch, float]


def _published(
    title: str,
    source: str,
    config: Config,
    chip: str,
    flags: str,
    times: dict[Batch, float],
    scheme: str = "",
) -> Published:
    common = "--max-model-len=20480", "--max-num-seqs=32", "--max-num-batched-tokens=4096", _DECODE_ONLY
    return Published(
        title, source, Setup(config, chip, [*common, *shlex.split(flags)], scheme or None), times
    )


# Where a source names no chip we take an A2. The cases of msmodeling are in its tests/benchmark/models/cases.
SERVERS = [
    _published("Qwen3-32B, TP4", "vllm-ascend #11266, #4656", _32B, "A2", "-tp 4",
               {Batch(8, 17408): 34.05, Batch(1, 15000): 38}),
    _published("Qwen3-32B, TP4, PIECEWISE", "vllm-ascend's suffix decoding tutorial", _32B, "A2",
               "-tp 4 -cc.cudagraph_mode=PIECEWISE", {Batch(8, 550): 59.1}),
    _published("Qwen3-8B, TP2", "msmodeling", _8B, "A2", "-tp 2", {Batch(32, 1536): 15.4}),
    _published("Qwen3-8B, TP8", "vllm-ascend #7829", _8B, "A2", "-tp 8", {Batch(1, 128): 9.9}),
    _published("Qwen3-30B-A3B, TP4", "msmodeling", _30B, "A3", "-tp 4",
               {Batch(1, 3450): 12.7, Batch(1, 1, 3200): 151.3}),
    _published("GLM-4.7, W8A8, DP2, TP8, MTP", "msmodeling", _GLM, "A3", f"-dp 2 -tp 8 -ep {_THREE_DRAFTS}",
               {Batch(16, 4352): 56.7}, "W8A8_DYNAMIC"),
    _published("DeepSeek-V3.1, W8A8, DP32, MTP", "msmodeling", _DEEPSEEK, "A3", f"-dp 32 -ep {_THREE_DRAFTS}",
               {Batch(6, 4200): 70.8}, "W8A8_DYNAMIC"),
    _published("Qwen3.5-27B, W8A8, TP2, MTP", "msmodeling", FAMILIES["qwen3.6-27b"].real(), "A3",
               f"-tp 2 {_THREE_DRAFTS}",
               {Batch(1, 4250): 27.3, Batch(3, 16500): 34.3, Batch(8, 16500): 39.8, Batch(1, 1, 3510): 447.1},
               "W8A8"),
    _published("MiniMax-M2.7, W8A8, DP2, TP8", "msmodeling", _MINIMAX_M2, "A3", "-dp 2 -tp 8 -ep",
               {Batch(12, 3900): 22.3}, "W8A8"),
    _published("MiniMax-M3, DP2, TP8", "vllm-ascend's nightly baseline", FAMILIES["minimax-m3"].real(), "A3",
               f"-dp 2 -tp 8 -ep {_OVERLAP}", {Batch(1, 320): 1000 / 18.13}),
]  # fmt: skip
PROFILED = _published("Qwen3-30B-A3B, DP8", "", _30B, "A3", "-dp 8 -ep", {Batch(12, 512): 0})
"""The server whose layer `measured` has."""


_ONLY_FUSION = "-cc.inductor_compile_config.ascend_compile.disable=prefetch,overlap,routed_rows"


def _print_saving(results: Path) -> None:
    """Its profile implies 2% from fusion. That server had no fault in its own fusions, as 0.30 has none."""
    fusing = replace(PROFILED.setup, flags=[*PROFILED.setup.flags, _ONLY_FUSION])
    sides = [(PROFILED.setup, "off", "off"), (fusing, "auto", "fusing"), (PROFILED.setup, "auto", "auto")]
    stock, fused, ours = (
        count(setup, choice, results / f"{PROFILED.title}-{name}.json", [*PROFILED.times])[0].step_us
        for setup, choice, name in sides
    )
    savings = f"fusion saves {1 - fused / stock:.1%}, and all our rules {1 - ours / stock:.1%}"
    print(f"On the profiled server, {savings}.")


def steps_of(server: Published, results: Path) -> list[DecodeStep]:
    return count(server.setup, "off", results / f"{server.title}-off.json", [*server.times])


def _print_errors(results: Path) -> None:
    rows = [
        (server, batch, published, step.step_us / 1000)
        for server in SERVERS
        for (batch, published), step in zip(server.times.items(), steps_of(server, results), strict=True)
    ]
    print("| Server | Step | Published ms | Estimate | Error | Held out | Source |\n" + "|---" * 7 + "|")
    for i, (server, (requests, context, prompt), published, ours) in enumerate(rows):
        step = f"a prompt of {prompt:,}" if prompt else f"{requests} at {context:,}"
        cells = f"{server.title}, {server.setup.chip}", step, f"{published:.1f}", f"{ours:.1f}"
        print(f"| {' | '.join(cells)} | {ours / published - 1:+.0%} | {'Yes' * (i % 2)} | {server.source} |")
    for name, some in ("all", rows), ("the held-out", rows[1::2]):
        median = statistics.median(abs(ours / published - 1) for *_, published, ours in some)
        print(f"The median error of {name} rows is {median:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, help="keeps each engine's trace, and reuses what is there")
    parser.add_argument("--saving", action="store_true", help="instead, what we save on the profiled server")
    parser.add_argument("--only-count", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = args.results or Path(scratch)
        if args.saving and settings.chip() != PROFILED.setup.chip:
            return run_on_chip("A3", "tools.whole_steps", "--saving", f"--results={results}", quietly=False)
        if args.saving:
            return _print_saving(results)
        for server in (each for each in SERVERS if each.setup.chip == settings.chip()):
            steps_of(server, results)
        if not args.only_count:
            run_on_chip("A3", "tools.whole_steps", f"--results={results}", "--only-count")
            _print_errors(results)
    return None


if __name__ == "__main__":
    main()
