"""The batches that `verify` runs: of the prompts, and of made-up requests that reach each captured graph."""

import itertools
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ascend_compile.cli.verify.comparison import Batch
from ascend_compile.files import InputError

STEPS = 6
_REQUESTS = (1, 2, 3, 7, 13)
"""At once. The larger batches need padding."""
_LONGEST_DECODE_PROMPT = 4
_STAND_INS = 2
_SHORTEST_LONG_PREFILL, _GROWTH = 65, 4


@dataclass(frozen=True)
class Batcher:
    """Makes batches within an engine's limits."""

    filler: Sequence[int]
    """The tokens of some ordinary text."""
    most_requests: int
    longest_request: int
    most_step_tokens: int

    def of_prompts(self, prompts: Sequence[Sequence[int]]) -> list[Batch]:
        """Each size of batch, and then more of the largest until every prompt has run."""
        for number, prompt in enumerate(prompts, 1):
            if not prompt:
                raise InputError(f"prompt {number} has no tokens")
            if len(prompt) + STEPS > self.longest_request:
                raise InputError(f"prompt {number} does not fit the model's {self.longest_request} tokens")
        sizes = sorted({min(size, self.most_requests) for size in _REQUESTS})
        sizes += [sizes[-1]] * math.ceil(max(len(prompts) - sum(sizes), 0) / sizes[-1])
        endless = itertools.cycle(map(tuple, prompts))
        return [tuple(itertools.islice(endless, size)) for size in sizes]

    def cut_to_fit(self, prompts: Iterable[Sequence[int]]) -> list[Sequence[int]]:
        return [prompt[: max(self.longest_request - STEPS, 1)] for prompt in prompts]

    def long_prefills(self, compiled_sizes: Iterable[int]) -> list[Batch]:
        """Steps of growing size, up to the scheduler's largest, whose last token spills into the next step.

        A kernel may be wrong only for many tokens or at a late position, and these steps have no graph.
        """
        most = min(self.most_step_tokens + 1, self.most_requests * (self.longest_request - STEPS))
        growing = (_SHORTEST_LONG_PREFILL * _GROWTH**i for i in itertools.count())
        sizes = {*itertools.takewhile(lambda size: 2 * size <= most, growing), *compiled_sizes, most}
        return [self.prefilling(size) for size in sorted(sizes) if size <= most]

    def decoding(self, requests: int, seed: int = 0) -> Batch:
        """So many requests, short enough to start in one step and so to decode together."""
        longest = min(_LONGEST_DECODE_PROMPT, max(self.most_step_tokens // requests, 1))
        return self._filled([longest - i % longest for i in range(requests)], ("decode", seed))

    def prefilling(self, tokens: int, seed: int = 0) -> Batch:
        """The fewest requests whose prompts have so many tokens."""
        whole, rest = divmod(tokens, longest := self.longest_request - STEPS)
        return self._filled(filter(None, [longest] * whole + [rest]), ("prefill", seed))

    def stand_ins(self, batch: Batch) -> list[Batch]:
        return [self._filled(map(len, batch), (batch, i)) for i in range(_STAND_INS)]

    def _filled(self, lengths: Iterable[int], seed: object) -> Batch:
        lengths, count = list(lengths), len(self.filler)
        # Requests that began alike would share their blocks in the prefix cache, and make a smaller step.
        starts = itertools.cycle(random.Random(repr((seed, lengths))).sample(range(count), count))
        return tuple(
            tuple(self.filler[(start + i) % count] for i in range(length))
            for start, length in zip(starts, lengths, strict=False)
        )


def with_padding(size: int, sizes: Iterable[int]) -> int:
    """One less than a capture size, unless a smaller graph would take that. A padded row can then leak."""
    return size if size == 1 or size - 1 in sizes else size - 1
