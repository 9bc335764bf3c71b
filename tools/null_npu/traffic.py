"""Requests of unequal length that arrive, overlap and leave, so that several graphs of each kind replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

TOP = 5
"""How many tokens' logprobs each step reports."""
# The step at which a request arrives, the length of its prompt, and that of its answer. Short prompts join
# decodes in PIECEWISE graphs, and the long one crosses into a second KV block as it decodes.
_SCHEDULE = (
    (0, 3, 16), (2, 1, 6), (3, 2, 12), (4, 5, 9), (6, 123, 10), (7, 2, 5), (7, 19, 8), (8, 1, 14), (11, 4, 4),
    (19, 7, 7),
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    step: int
    prompt: dict[str, Any]
    length: int
    how: dict[str, Any] = field(default_factory=dict)
    """More arguments for the engine's `add_request`."""


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """For each token, those of the likeliest few."""


@dataclass(frozen=True)
class Served:
    answers: list[Answer]
    steps: Counter[tuple[str, int]]
    """How many steps ran in each graph mode and padded size."""

    def sizes(self, mode: str) -> set[int]:
        return {tokens for kind, tokens in self.steps if kind == mode}


def requests(vocabulary: int = 250) -> list[Request]:
    return [
        Request(step, {"prompt_token_ids": [2 + (7 * i * i + 31 * n) % (vocabulary - 2) for i in range(size)]}, length)
        for n, (step, size, length) in enumerate(_SCHEDULE)
    ]


def serve_traffic(llm: Any, given: Sequence[Request] | None = None, logprobs: bool = True) -> Served:
    """The engine needs `disable_log_stats=False` and `cudagraph_metrics=True`."""
    from vllm import SamplingParams

    engine, waiting = llm.llm_engine, list(enumerate(given or requests()))
    steps: Counter[tuple[str, int]] = Counter()
    record = engine.logger_manager.record
    engine.logger_manager.record = _counting(record, steps)
    finished, step = {}, 0
    try:
        while waiting or engine.has_unfinished_requests():
            while waiting and (waiting[0][1].step <= step or not engine.has_unfinished_requests()):
                n, request = waiting.pop(0)
                greedy = SamplingParams(
                    temperature=0, max_tokens=request.length, logprobs=TOP if logprobs else None,
                    ignore_eos=True, detokenize=False,
                )  # fmt: skip
                engine.add_request(str(n), dict(request.prompt), greedy, **request.how)
            finished |= {int(output.request_id): _answer(output) for output in engine.step() if output.finished}
            step += 1
    finally:
        engine.logger_manager.record = record
    return Served([finished[n] for n in sorted(finished)], steps)


def _counting(record: Callable[..., None], steps: Counter[tuple[str, int]]) -> Callable[..., None]:
    def count(scheduler_stats: Any, **others: Any) -> None:
        if scheduler_stats and (step := scheduler_stats.cudagraph_stats):
            steps[step.runtime_mode, step.num_padded_tokens] += 1
        record(scheduler_stats=scheduler_stats, **others)

    return count


def _answer(output: Any) -> Answer:
    (choice,) = output.outputs
    logprobs = [{token: each.logprob for token, each in step.items()} for step in choice.logprobs or ()]
    return Answer(list(output.prompt_token_ids), list(choice.token_ids), logprobs)
