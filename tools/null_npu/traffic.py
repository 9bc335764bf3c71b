"""Serves the overlapping requests of `doctor` and `bench`, in process or over HTTP, and keeps the answers."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ascend_compile.platform.commands import traffic
from tools.served import Server

_SECONDS_A_STEP = 0.2
TOP = 5
"""How many tokens' logprobs each step reports."""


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
    steps: Counter[tuple[str, int]] = field(default_factory=Counter)
    """How many steps ran in each graph mode and padded size."""
    drafts: Counter[str] = field(default_factory=Counter)
    """How many draft tokens were proposed, and how many accepted."""

    def sizes(self, mode: str) -> set[int]:
        return {tokens for kind, tokens in self.steps if kind == mode}


def requests(vocabulary: int = 250) -> list[Request]:
    return [
        Request(
            step,
            {"prompt_token_ids": [2 + (7 * i * i + 31 * n) % (vocabulary - 2) for i in range(size)]},
            length,
        )
        for n, (step, size, length) in enumerate(traffic.SCHEDULE)
    ]


def serve_traffic(llm: Any, given: Sequence[Request] | None = None, logprobs: bool = True) -> Served:
    """The engine needs `disable_log_stats=False` and `cudagraph_metrics=True`."""
    from vllm import SamplingParams

    engine, given = llm.llm_engine, given or requests()

    def submit(n: int) -> str:
        greedy = SamplingParams(
            temperature=0, max_tokens=given[n].length, logprobs=TOP if logprobs else None,
            ignore_eos=True, detokenize=False,
        )  # fmt: skip
        engine.add_request(str(n), dict(given[n].prompt), greedy, **given[n].how)
        return str(n)

    served, record = Served([]), engine.logger_manager.record
    engine.logger_manager.record = _counting(record, served)
    try:
        outputs, _ = traffic.serve(engine, [request.step for request in given], submit)
    finally:
        engine.logger_manager.record = record
    served.answers.extend(map(_answer, outputs))
    return served


def serve_traffic_over_http(
    server: Server, logprobs: bool = True, given: Sequence[Request] | None = None
) -> list[Answer]:
    def ask(request: Request) -> Answer:
        time.sleep(request.step * _SECONDS_A_STEP)
        prompt = request.prompt["prompt_token_ids"]
        how: dict[str, Any] = {
            "max_tokens": request.length,
            "ignore_eos": True,
            "return_tokens_as_token_ids": True,
        }
        (choice,) = server.complete(prompt, logprobs=TOP if logprobs else None, **how)
        steps = choice["logprobs"]["top_logprobs"] if choice["logprobs"] else ()
        values = [
            {int(key.removeprefix("token_id:")): value for key, value in step.items()} for step in steps
        ]
        return Answer(prompt, choice["token_ids"], values)

    with ThreadPoolExecutor(len(traffic.SCHEDULE)) as pool:
        return list(pool.map(ask, given or requests()))


def _counting(record: Callable[..., None], served: Served) -> Callable[..., None]:
    def count(scheduler_stats: Any, **others: Any) -> None:
        if scheduler_stats and (step := scheduler_stats.cudagraph_stats):
            served.steps[step.runtime_mode, step.num_padded_tokens] += 1
        if scheduler_stats and (drafts := scheduler_stats.spec_decoding_stats):
            served.drafts.update(proposed=drafts.num_draft_tokens, accepted=drafts.num_accepted_tokens)
        record(scheduler_stats=scheduler_stats, **others)

    return count


def _answer(output: Any) -> Answer:
    (choice,) = output.outputs
    logprobs = [{token: each.logprob for token, each in step.items()} for step in choice.logprobs or ()]
    return Answer(list(output.prompt_token_ids), list(choice.token_ids), logprobs)
