"""2,000 mixed requests with cancellations and preemption, at -O3 against -O0 in fp32, on a tiny random model.

tools/run host python -m tools.benchmarks.soak
"""

import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from tools.forked import run_forked
from tools.host import VOCABULARY, start, write_tiny_model

REQUESTS, AT_ONCE, TIE = 2000, 24, 1e-3
MOST_GROWTH = 0.01


def soak(folder: Path, model: Path, level: int) -> dict[str, Any]:
    from vllm import SamplingParams

    # Too few blocks for the requests that run at once, so some are preempted.
    limits = {
        "max_num_seqs": 16,
        "max_num_batched_tokens": 64,
        "block_size": 16,
        "num_gpu_blocks_override": 24,
    }
    llm = start(
        folder, model, optimization_level=level, async_scheduling=True, disable_log_stats=False, **limits
    )
    engine, rng, finished, memory, cancelled = llm.llm_engine, random.Random(0), {}, [], set()
    stems = [rng.choices(range(VOCABULARY), k=40) for _ in range(8)]

    def step() -> None:
        for done in (output for output in engine.step() if output.finished):
            ranked = [sorted(each.logprob for each in row.values()) for row in done.outputs[0].logprobs]
            finished[done.request_id] = list(done.outputs[0].token_ids), [row[-1] - row[-2] for row in ranked]

    for i in range(REQUESTS):
        prompt = rng.choice(stems)[: rng.randrange(41)] + rng.choices(range(VOCABULARY), k=rng.randint(1, 40))
        params = SamplingParams(
            temperature=0, max_tokens=rng.randint(1, 40), ignore_eos=True, detokenize=False, logprobs=2
        )
        engine.add_request(str(i), {"prompt_token_ids": prompt}, params)
        if rng.random() < 0.1:
            cancelled.add(victim := str(i - rng.randrange(AT_ONCE)))
            engine.abort_request([victim])
        while engine.get_num_unfinished_requests() > i // 20 % AT_ONCE:
            step()
        memory.append(psutil.Process().memory_info().rss)
    while engine.has_unfinished_requests():
        step()
    preemptions = next(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions")
    return {"finished": finished, "cancelled": cancelled, "memory": memory, "preemptions": preemptions}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model("qwen3", Path(scratch, "model"))
        eager, ours = (run_forked(soak, Path(scratch, str(level)), model, level).result for level in (0, 3))
    names, ties, wrong = {str(i) for i in range(REQUESTS)} - ours["cancelled"], 0, 0
    for name in names:
        (want, margins), (got, _) = eager["finished"][name], ours["finished"][name]
        if got != want:
            first = next(i for i, (a, b) in enumerate(zip(got, want, strict=True)) if a != b)
            ties, wrong = ties + (margins[first] < TIE), wrong + (margins[first] >= TIE)
    middle, end = ours["memory"][REQUESTS // 2], max(ours["memory"][REQUESTS // 2 :])
    print(
        f"{len(names)} compared, {REQUESTS - len(names)} cancelled, {ours['preemptions']} preemptions: "
        f"{wrong} wrong, {ties} ties. Memory over the second half: {middle >> 20} to {end >> 20} MiB"
    )
    return bool(wrong or not ours["preemptions"] or end > middle * (1 + MOST_GROWTH))


if __name__ == "__main__":
    sys.exit(main())
