"""transformers' `generate()` on the real model, compiled as the docs say, over eager.

tools/run host python -m tools.benchmarks.generate
"""

import statistics
import tempfile
import time
from typing import Any

import torch
import transformers

from tools.host import REAL_MODEL

PROMPT_LENGTHS = 12, 40, 7, 25, 64, 12, 40, 31
NEW_TOKENS = 48
CACHES = {"static": {"cache_implementation": "static"}, "dynamic": {}}


def seconds(model: Any, prompt: torch.Tensor, cache: dict[str, str]) -> float:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    began = time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths, **cache)
    return time.perf_counter() - began


def main() -> None:
    torch.manual_seed(0)
    eager, compiled = (
        transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16) for _ in range(2)
    )
    with tempfile.TemporaryDirectory() as scratch:
        options: dict[str, Any] = {"level": 3, "cache_dir": scratch}
        compiled.forward = torch.compile(compiled.forward, backend="ascend", dynamic=True, options=options)
        for name, cache in CACHES.items():
            prompts = [torch.randint(eager.config.vocab_size, (1, n)) for n in PROMPT_LENGTHS]
            (_, first), *rest = [[seconds(model, x, cache) for model in (eager, compiled)] for x in prompts]
            leads = [theirs / ours for theirs, ours in rest]
            print(
                f"{name} cache: the first prompt takes {first:.0f} s. The next take "
                f"{statistics.median(ours for _, ours in rest):.2f} s, with a lead over eager of "
                f"{statistics.median(leads):.2f}: {', '.join(f'{lead:.2f}' for lead in leads)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
