"""Decides, with all ranks, which forms of the rule `merge_collectives` a forward's plans use."""

import logging
from collections.abc import Mapping, Sequence

from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.setbacks import differs
from ascend_compile.checks.checker import RUN_DOCTOR
from ascend_compile.checks.trial import Agree
from ascend_compile.frontends.capture.forward_check import Forward, described
from ascend_compile.frontends.capture.record import Record, source_of
from ascend_compile.frontends.capture.round_trips.finding import RoundTrip, pay, round_trips
from ascend_compile.frontends.capture.script import Script
from ascend_compile.graph_capture.errors import model_line
from ascend_compile.report import Refusal, Remark
from ascend_compile.timing.chips import CHIPS

logger = logging.getLogger(__name__)

_RULE, _UNLIKE_RANKS = "merge_collectives", "the ranks use their results in different ways"


class Merges:
    """A form that fails once stays off, for all of the model's graphs."""

    def __init__(self, compiler: Compiler, agree: Agree) -> None:
        self._device, self._report, self._agree = compiler.device, compiler.report, agree
        self.gathers = self.tails = self.trips = _RULE in compiler.rules and bool(compiler.device.chip)
        self._has_merged_a_gather = False

    def most_tokens(self, record: Record, forwards: Sequence[Forward]) -> int:
        """Of the batches that are to go without their round trips. Only decode steps are so small."""
        trips = self._round_trips(record) if all(each.is_one_graph for each in forwards) else []
        chip = CHIPS.get(self._device.chip, CHIPS["A3"])
        sizes = sorted((each.tokens for each in forwards if trips), reverse=True)
        return next((tokens for tokens in sizes if pay(trips, record, tokens, chip)), 0)

    def agreed_trips(self, record: Record, is_small: bool) -> Sequence[RoundTrip]:
        """Also gives up the tails, unless every rank has the same."""
        if self.tails and differs(self._agree, [tail[:3] for tail in record.tails]):
            self._give_up_tails(_UNLIKE_RANKS)
        trips = self._round_trips(record) if is_small else []
        outlines = [(trip.places, trip.sum and trip.sum.scale, len(trip.fetched)) for trip in trips]
        if self.trips and differs(self._agree, outlines):
            self.give_up_trips(_UNLIKE_RANKS)
        return trips if self.trips else []

    def survive(self, script: Script, errors: Mapping[int, float]) -> bool:
        """Gives a form up if one of its parts failed the self-check on any rank."""
        # If the sum was its segment's last step, the next segment is the first to show it.
        sums = {script.launched_in[tail.sum] + i for tail in script.tails for i in (0, 1)}
        gathers = {script.launched_in[trip.gather] for trip in script.trips}
        for parts, give_up in (sums, self._give_up_tails), (gathers, self.give_up_trips):
            wrong = (described(script.parts[i], errors[i]) for i in parts & {*errors})
            if parts and (how := self._agree(next(wrong, None))):
                give_up(f"the merged form failed its self-check: {how}")
                return False
        return True

    def report(self, script: Script, record: Record) -> None:
        steps = [*(tail.sum for tail in script.tails), *(trip.gather for trip in script.trips)]
        lines = dict.fromkeys(source_of(origin := record.origins[i]) or origin.traced for i in steps)
        self._report.remarks += [Remark(_RULE, "fused", None, line, tokens=record.tokens) for line in lines]

    def report_a_gather(self) -> None:
        if not self._has_merged_a_gather:
            self._report.remarks.append(Remark(_RULE, "fused", None, model_line()))
        self._has_merged_a_gather = True

    def report_a_loss(self, refusal: Refusal, tokens: tuple[int, int]) -> None:
        if refusal.kind == "failed":
            self.give_up_trips(refusal.reason)
        else:
            self._report.remarks.append(Remark.miss(_RULE, refusal, tokens=tokens))

    def give_up_trips(self, why: str) -> None:
        self.trips = False
        self._miss("a reduce-scatter and the gather after it", why)

    def _give_up_tails(self, why: str) -> None:
        self.tails = False
        self._miss("a gather and the all-reduce after it", why)

    def _round_trips(self, record: Record) -> list[RoundTrip]:
        return round_trips(record, self._device.process_groups) if self.trips else []

    def _miss(self, what: str, why: str) -> None:
        reason = f"{what} stay two collectives, because {why}"
        logger.warning("%s", reason[0].upper() + reason[1:])
        self._report.remarks.append(Remark.miss(_RULE, Refusal(reason, RUN_DOCTOR, "failed")))
