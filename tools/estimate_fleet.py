"""Prints the README's table: `ascend-compile estimate` for models that people serve, at their full size.

tools/run npu python -m tools.estimate_fleet [NAME ...] [--results FOLDER]
"""

import argparse
import dataclasses
import json
import re
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ascend_compile.cli.counting import CONTEXT
from ascend_compile.cli.step_tables import milliseconds, step_time
from ascend_compile.files import as_type, write_atomically
from ascend_compile.platform.commands.weightless.question import Question
from ascend_compile.timing.step import DecodeStep, compare
from tools.forked import private_vllm_cache, run_forked
from tools.null_npu.models import fleet_folder

_BATCH = 8
_MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
_QWEN3 = {"vocab_size": 151936}


@dataclass(frozen=True)
class Deployment:
    """A config of the fleet, with the sizes that it cuts down, and flags that fit it in 64 GB NPUs."""

    title: str
    flags: str
    layers: int
    sizes: dict[str, int] = field(default_factory=dict)


DEPLOYMENTS = {
    "qwen3-32b": Deployment("Qwen3-32B, TP4", "-tp 4", 64, _QWEN3),
    "qwen3-32b-w8a8": Deployment("Qwen3-32B W8A8, TP4", "-tp 4 --quantization ascend", 64, _QWEN3),
    "qwen3-235b-w8a8": Deployment(
        "Qwen3-235B W8A8, TP8, EP", "-tp 8 -ep --quantization ascend", 94, {**_QWEN3, "num_experts": 128}
    ),
    "qwen3-vl-30b": Deployment("Qwen3-VL-30B, text, TP2", "-tp 2", 48, {**_QWEN3, "num_experts": 128}),
    "qwen3.5-27b": Deployment("Qwen3.5-27B, TP2, MTP", f"-tp 2 {_MTP}", 64, {"vocab_size": 248320}),
    "gpt-oss-120b": Deployment(
        "gpt-oss-120b, TP8", "-tp 8", 36, {"vocab_size": 201088, "num_local_experts": 128}
    ),
    "glm-4.7": Deployment(
        "GLM-4.7, DP2, TP8, EP, MTP",
        f"-dp 2 -tp 8 -ep {_MTP}",
        92,
        {"vocab_size": 151552, "n_routed_experts": 160, "first_k_dense_replace": 3},
    ),
    "deepseek-v3.2": Deployment(
        "DeepSeek-V3.2, DP4, TP8, EP, MTP",
        f"-dp 4 -tp 8 -ep {_MTP}",
        61,
        {
            "vocab_size": 129280,
            "n_routed_experts": 256,
            "n_group": 8,
            "topk_group": 4,
            "first_k_dense_replace": 3,
        },
    ),
}


def write_full_size(name: str, folder: Path) -> Path:
    deployment, source = DEPLOYMENTS[name], fleet_folder(name)
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {**deployment.sizes, "num_hidden_layers": deployment.layers}
    if kinds := text.get("layer_types"):
        text["layer_types"] = kinds * (deployment.layers // len(kinds))
    write_atomically(folder / "config.json", json.dumps(config))
    if (path := source / "quant_model_description.json").exists():
        described = json.loads(path.read_text())
        first = {key: scheme for key, scheme in described.items() if ".layers.0." in key}
        for layer in range(deployment.layers):
            for key, scheme in first.items():
                key = key.replace(".layers.0.", f".layers.{layer}.")
                experts = range(text["num_experts"]) if ".experts.0." in key else [None]
                described |= {
                    key if i is None else re.sub(r"experts\.0", f"experts.{i}", key): scheme for i in experts
                }
        write_atomically(folder / path.name, json.dumps(described))
    return folder


def estimate(name: str, choice: str, results: Path) -> DecodeStep:
    """`choice` is the value of ASCEND_COMPILE. The engine is the command's, forked to save its imports."""
    if not (kept := results / f"{name}-{choice}.json").exists():
        with tempfile.TemporaryDirectory() as scratch:
            model = write_full_size(name, Path(scratch, name))
            env = {"ASCEND_COMPILE": choice, "VLLM_CACHE_ROOT": private_vllm_cache(Path(scratch, "cache"))}
            step = run_forked(_count, model, DEPLOYMENTS[name].flags, Path(scratch), env=env).result
        write_atomically(kept, json.dumps(dataclasses.asdict(step)))
    return as_type(DecodeStep, json.loads(kept.read_text()), str(kept))


def _count(model: Path, flags: str, scratch: Path) -> DecodeStep:
    from ascend_compile.platform.commands.weightless.estimate import CountedEngine

    question = Question("A2", [_BATCH], CONTEXT)
    return CountedEngine(str(model), shlex.split(flags), question, scratch).steps()[_BATCH]


def row(name: str, theirs: DecodeStep, ours: DecodeStep) -> str:
    both = compare(_BATCH, _BATCH, theirs, ours)
    cells = [
        DEPLOYMENTS[name].title,
        *(f"{side.launches:,}" for side in (theirs, ours)),
        *map(step_time, (theirs, ours)),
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

    print("| Model | Launches, stock | Ours | Estimated ms, stock | Ours | Estimated ms saved |")
    print("|---|---|---|---|---|---|")
    names = args.names or list(DEPLOYMENTS)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            steps = (estimate(name, choice, args.results or Path(scratch)) for choice in ("off", "auto"))
            print(row(name, *steps), flush=True)


if __name__ == "__main__":
    main()
