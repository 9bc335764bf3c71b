"""Serves the real model at each level, and compares it with transformers in fp32.

tools/run host python -m tools.benchmarks.numerics
"""

import statistics
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tools.host import REAL_MODEL, expected_tokens
from tools.served import serve

TEXTS = [
    "The capital of France is",
    "def add(a, b):",
    "Once upon a time, in a village by the sea, there lived",
    "The three primary colours are",
    "To boil an egg, first",
]
STEPS = 16
MARGIN = 1.25
"""How many times -O0's mean error in bf16 a level may have."""


@torch.no_grad()
def main() -> int:
    prompts = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)(TEXTS).input_ids
    wanted = expected_tokens(REAL_MODEL, prompts, STEPS)
    reference = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    flags = ["--max-model-len=128", "--max-num-seqs=8", "-cc.cudagraph_capture_sizes=[4,8,48]"]
    errors, passed = [], True
    for level in range(4):
        choices = {}
        for dtype in "float32", "bfloat16":
            command = ["vllm", "serve", REAL_MODEL, f"-O{level}", f"--dtype={dtype}", *flags]
            with tempfile.TemporaryDirectory() as folder, serve(command, Path(folder)) as server:
                choices[dtype] = server.complete(prompts, max_tokens=STEPS, ignore_eos=True, logprobs=0)
        distances = []
        for prompt, choice in zip(prompts, choices["bfloat16"], strict=True):
            tokens = choice["token_ids"]
            exact = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            distances += (
                (exact[range(STEPS), tokens] - torch.tensor(choice["logprobs"]["token_logprobs"]))
                .abs()
                .tolist()
            )
        errors.append(statistics.fmean(distances))
        is_equal = [choice["token_ids"] for choice in choices["float32"]] == wanted
        passed &= is_equal and errors[-1] <= MARGIN * errors[0]
        print(
            f"-O{level}: fp32 tokens equal: {is_equal}; mean bf16 logprob error {errors[-1]:.4f}", flush=True
        )
    return not passed


if __name__ == "__main__":
    sys.exit(main())
