"""Lets the device say which steps with a prompt replay the graphs that `prompt_graphs` added.

A graph saves Python's launches, and computes the padding. For 264 tokens that are padded to 384, a slow CPU
gains and a fast one loses. So the graph races the forward that has no graph and no padding.
"""

import bisect
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable

from ascend_compile.backend.setbacks import differs
from ascend_compile.checks.speeds import CLEAR_LOSS
from ascend_compile.checks.trial import gathered
from ascend_compile.frontends.capture.forward_check import TrialFailed, failure_of
from ascend_compile.frontends.capture.tuning import may_race
from ascend_compile.platform import compat
from ascend_compile.platform.config.user_settings import user_settings
from ascend_compile.platform.graphs.trial_batch import TrialBatch
from ascend_compile.platform.session import Session, facts_of_model, first_of_any_replica
from ascend_compile.platform.vllm_types import PaddedBatch
from ascend_compile.report import Refusal, Remark, Timing

logger = logging.getLogger(__name__)

Forward = Callable[[], object]
Prepare = Callable[[int, bool, Callable[[Forward], object]], None]
"""Prepares a step of so many tokens, with or without graphs, and hands its forward to the last argument."""
_RULE, _LAPS, _MOST_TRIED = "prompt_graphs", 2, 4
_TIE = 1.01


def races_prompts(session: Session) -> bool:
    config, options = session.vllm_config, session.options
    # Pipeline stages must pad alike, and cannot tell each other. `check` makes each replay slow.
    is_timed = may_race(session.compiler) and not options.check and not session.is_serving
    is_free = _RULE not in options.enable and config.parallel_config.pipeline_parallel_size == 1
    return bool(user_settings(config).prompt_sizes) and is_timed and is_free


class PromptRace:
    """All ranks make the same runs, and come to the same verdict."""

    def __init__(self, session: Session, trial: TrialBatch, prepare: Prepare) -> None:
        self._session, self._trial, self._prepare = session, trial, prepare
        self._us, self._timing = functools.cache(self._measure), functools.cache(self._race)

    def sooner_without_graphs(self, captured: Iterable[PaddedBatch]) -> set[int]:
        """The numbers of tokens that are not to be padded. A capture size itself never is one."""
        sizes = sorted({batch.num_tokens for batch in captured})
        added = user_settings(self._session.vllm_config).prompt_sizes
        ranges = [pair for pair in itertools.pairwise([0, *sizes]) if pair[1] in added]
        multiple = self._session.integration.token_multiple
        try:
            with self._session.report.timed("racing whole graphs"):
                # Where Python's launches outlast even the largest graph, one race settles every size.
                if not ranges or self._pays(ranges[-1][1], ranges[0][0] + multiple):
                    return set()
                losses = [loss for pair in ranges if (loss := self._below_break_even(*pair))]
        except TrialFailed as failure:
            logger.warning("The graphs for prompts stay untimed, because a run failed: %s", failure)
            return set()
        for unpadded, reason in losses:
            logger.info("%s", reason[0].upper() + reason[1:])
            refusal = Refusal(reason, "Nothing: your machine is faster without the padding.", "slower")
            self._session.report.remarks.append(
                Remark.miss(_RULE, refusal, tokens=(unpadded[0], unpadded[-1]))
            )
        return {tokens for unpadded, _ in losses for tokens in unpadded}

    def _pays(self, size: int, tokens: int) -> bool:
        timing = self._timing(size, tokens)
        return timing.kernel_us <= _TIE * timing.original_us

    def _below_break_even(self, before: int, size: int) -> tuple[range, str] | None:
        """The steps that lose by being padded to this size, if any, and how much."""
        multiple = self._session.integration.token_multiple
        tried = range(before + multiple, size, math.ceil((size - before) / _MOST_TRIED / multiple) * multiple)
        pays = functools.partial(self._pays, size)
        if not tried or pays(tried[0]):
            return None
        losses = bisect.bisect_left(tried, True, 1, key=pays)
        unpadded, last = range(before + 1, [*tried, size][losses]), self._timing(size, tried[losses - 1])
        reason = (
            f"steps of {unpadded[0]} to {unpadded[-1]} tokens run without a graph, because the one for "
            f"{size} takes {last.kernel_us / 1000:.2f} ms, and {last.tokens} unpadded tokens take "
            f"{last.original_us / 1000:.2f} ms"
        )
        return unpadded, reason

    def _race(self, size: int, tokens: int) -> Timing:
        compiler, cache = self._session.compiler, self._session.compiler.cache
        config = self._session.vllm_config
        ranks = config.parallel_config.data_parallel_size, compat.expert_ranks(config)
        key = compiler.key_of(_RULE, facts_of_model(config), config.additional_config, ranks, size, tokens)
        stored = cache.load_timings(key) if cache else None
        if differs(first_of_any_replica, stored) or not stored:
            times = self._us(size, True), self._us(tokens, False)
            stored = [Timing(_RULE, f"the graphs for {size} tokens", tokens, *times)]
            # A narrow loss may have been a busy neighbour's doing, so the next start races again.
            if cache and not _TIE < times[0] / times[1] < CLEAR_LOSS:
                cache.store_timings(key, stored)
        compiler.report.timings += stored
        return stored[0]

    def _measure(self, tokens: int, has_graphs: bool) -> float:
        """The slowest rank's best lap. The first lap of a new size may compile kernels."""
        laps = [self._lap(tokens, has_graphs) for _ in range(_LAPS)]  # a step's metadata serves one forward
        return max(map(float, gathered(first_of_any_replica, repr(min(laps)))))

    def _lap(self, tokens: int, has_graphs: bool) -> float:
        device, times, results, told = self._session.integration.device, list[float](), [], list[str]()

        def timed(forward: Forward) -> object:
            with self._trial.filled(tokens, distinct_rows=tokens):  # which spreads the experts
                device.synchronize()
                # The ranks start together, and none starts a collective that a failed one would not join.
                if failure := first_of_any_replica(None):
                    told.append(failure)
                    raise TrialFailed(failure)
                times.extend(device.laps([lambda: results.append(forward())], [0]))
            return results[0]

        mine = failure_of(lambda: self._prepare(tokens, has_graphs, timed))
        if failure := told[0] if told else first_of_any_replica(mine):
            raise TrialFailed(failure)
        return times[0]
