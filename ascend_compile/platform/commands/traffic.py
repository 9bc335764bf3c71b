"""Requests of unequal length that arrive, overlap and leave, so that several graphs of each kind replay."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.outputs import RequestOutput
    from vllm.v1.engine.llm_engine import LLMEngine

# The step at which a request arrives, the length of its prompt, and that of its answer. Short prompts join
# decodes in PIECEWISE graphs, and the long one crosses into a second KV block as it decodes.
SCHEDULE = (
    (0, 3, 16), (2, 1, 6), (3, 2, 12), (4, 5, 9), (6, 123, 10), (7, 2, 5), (7, 19, 8), (8, 1, 14), (11, 4, 4),
    (19, 7, 7),
)  # fmt: skip


def serve(
    engine: "LLMEngine", arrivals: Sequence[int], submit: Callable[[int], str]
) -> tuple[list["RequestOutput"], int]:
    """Has `submit` add each request at its step, and name it. Gives their answers, and the count of steps."""
    names, finished, step = list[str](), dict[str, "RequestOutput"](), 0
    while len(names) < len(arrivals) or engine.has_unfinished_requests():
        while len(names) < len(arrivals) and (
            arrivals[len(names)] <= step or not engine.has_unfinished_requests()
        ):
            names.append(submit(len(names)))
        finished |= {output.request_id: output for output in engine.step() if output.finished}
        step += 1
    return [finished[name] for name in names], step
