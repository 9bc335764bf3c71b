"""Prints launches per layer and compile time, for vllm-ascend's compiler and for ours, as Markdown.

tools/run npu python -m tools.null_npu.launches [MODEL ...] [--layers N] [--kernels] [--dynamo-only]
"""

import argparse
import tempfile
from pathlib import Path

from tools.null_npu.engine import run_engine
from tools.null_npu.models import MODELS

_DYNAMO_ONLY = {"capture_fusion": False, "self_check": False}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"all by default: {', '.join(MODELS)}")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--kernels", action="store_true", help="also list our launches")
    parser.add_argument(
        "--dynamo-only", action="store_true", help="without fusion at capture or generated kernels"
    )
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    print("| Model | vllm-ascend's launches | Ours | vllm-ascend's compile CPU time | Ours |")
    print("|---|---|---|---|---|")
    for model in args.models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            peer, ours = (
                run_engine(
                    Path(scratch, choice),
                    model,
                    {"ASCEND_COMPILE": choice},
                    options={
                        "dump_dir": None,
                        **(_DYNAMO_ONLY if args.dynamo_only else {}),
                    },  # a dump is slow
                    config={"num_hidden_layers": args.layers},
                )
                for choice in ("off", "auto")
            )
            cells = [
                model,
                len(peer.log.layer()),
                len(ours.log.layer()),
                *(f"{run.compile_seconds:.2f} s" for run in (peer, ours)),
            ]
            print(
                "|", " | ".join(map(str, cells)), "|", *(ours.log.layer() if args.kernels else ()), flush=True
            )


if __name__ == "__main__":
    main()
