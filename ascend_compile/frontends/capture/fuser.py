"""Fuses a forward at capture: rehearses it at each size, plans its segments, and tries the plans."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.crash import CompilerError
from ascend_compile.backend.program import Program
from ascend_compile.backend.setbacks import differs
from ascend_compile.cache import digest
from ascend_compile.checks.checker import RUN_DOCTOR
from ascend_compile.checks.speeds import BANDS, Tokens, bands_of
from ascend_compile.checks.trial import Agree, alone
from ascend_compile.frontends.capture import leftovers
from ascend_compile.frontends.capture.following.guided import Guided, Lockstep, Witness
from ascend_compile.frontends.capture.following.rehearsal import Rehearsal
from ascend_compile.frontends.capture.following.stand_ins import StandIns
from ascend_compile.frontends.capture.forward_check import (
    Forward,
    ForwardCheck,
    TrialFailed,
    described,
    failure_of,
)
from ascend_compile.frontends.capture.merging import Merges
from ascend_compile.frontends.capture.record import Record, source_of, specialised
from ascend_compile.frontends.capture.round_trips.finding import RoundTrip
from ascend_compile.frontends.capture.sampling import Family, families
from ascend_compile.frontends.capture.script import Part, Script, Segment, write_script
from ascend_compile.frontends.capture.segment_job import SegmentJob
from ascend_compile.frontends.capture.trust import treatment_on
from ascend_compile.frontends.capture.tuning import Tuner, can_tune, may_race
from ascend_compile.fx.nodes import is_model_code
from ascend_compile.graph_capture.errors import is_plumbing
from ascend_compile.options import SelfCheck
from ascend_compile.report import Leftover, Refusal, Remark
from ascend_compile.schedule.scheduler import Scheduler
from ascend_compile.schedule.step import Schedule

logger = logging.getLogger(__name__)

_STILL_CAPTURED = "The graphs are still captured. Open an issue with this report and its crash folder."


@dataclass
class _Plans:
    """The plans that several sizes share."""

    record: Record
    script: Script
    programs: list[Program]
    schedules: dict[Tokens, Schedule] = dataclasses.field(default_factory=dict)
    """By the band of batches that each was raced for."""


@dataclass(frozen=True)
class Guide:
    """Makes the followers of one size's forward. A call gives the one for its capture."""

    fuser: "CaptureFuser"
    plans: _Plans
    family: Family
    position: int
    tokens: int

    def __call__(self) -> Guided:
        return self.fuser._guide_capture(self.plans, self.family, self.position, self.tokens)

    @property
    def script(self) -> Script:
        return self.plans.script

    def fused(self, witness: Witness | None = None) -> Guided:
        return self.fuser._guided(self.plans, self.record(), witness)

    def unfused(self, witness: Witness | None = None) -> Lockstep:
        return Lockstep(self.fuser._device.type, self.fuser._treatment, self.record(), self.script, witness)

    def record(self) -> Record:
        return self.family.rehearsed.get(self.position) or self.family.predicted(self.tokens)


class CaptureFuser:
    """The capture front end for one model. `agree` spans the ranks that run a forward together."""

    def __init__(self, compiler: Compiler, agree: Agree = alone) -> None:
        self._compiler, self._agree = compiler, agree
        self._device, self._report = compiler.device.torch_device, compiler.report
        self._treatment = treatment_on(compiler.device)
        self._jobs: dict[tuple[Segment, tuple[int, int]], SegmentJob] = {}
        self.refusals: list[str] = []
        """Which graphs were captured unfused, and why."""
        self._plain: set[Hashable] = set()
        """The segments whose fused form was wrong."""
        self._described: set[Program] = set()
        self._merges = Merges(compiler, agree)
        self._leftovers: dict[int, list[Leftover]] = {}
        """For each model, by its id, those of the graphs that were planned last."""

    def plan(
        self, what: str, forwards: Sequence[Forward], model: nn.Module, thorough: bool = False
    ) -> dict[Forward, Guide]:
        """Plans forwards that differ in size alone, and gives those that may be captured fused.

        `what` names their graphs. Only if `thorough` is every size rehearsed.
        """
        places = (place for module in model.modules() for place in (vars(module), module._buffers))
        attributes = {id(x): x for place in places for x in place.values() if isinstance(x, Tensor)}
        forwards = sorted(forwards, key=lambda forward: -forward.tokens)
        tokens = [forward.tokens for forward in forwards]
        logger.info("Rehearsing %s, for %d sizes, to fuse them", what, len(tokens))
        with self._report.timed("rehearsals"):
            found = families(
                tokens,
                lambda i: self._rehearse(what, forwards[i], attributes),
                lambda chosen: self._ranks_agree(what, chosen),
                lambda error: self.refuse(what, None, self._compiler.save_crash(error, {})),
                thorough,
            )
        # The larger families come first, because a size that stands alone can borrow most of their plans.
        found.sort(key=lambda family: -len(family.rehearsed))
        guides: dict[Forward, Guide] = {}
        for family in found if self._ranks_agree(what, [[*each.rehearsed] for each in found]) else ():
            try:
                for plans, sizes in self._tried_plans(what, family, forwards):
                    if failure := self._agree(self._adopt(plans, family, None if guides else model)):
                        raise TrialFailed(failure)
                    own = {forwards[i]: Guide(self, plans, family, i, tokens[i]) for i in sizes}
                    if can_tune(self._compiler, forwards):
                        with self._report.timed("racing whole graphs"):
                            self._tune(plans, own, model)
                    guides |= own
            except TrialFailed as failure:
                self.refuse(what, family.record.tokens, str(failure))
                guides = {each: guide for each, guide in guides.items() if guide.family is not family}
        return guides

    def _tried_plans(
        self, what: str, family: Family, forwards: Sequence[Forward]
    ) -> Iterator[tuple[_Plans, list[int]]]:
        """One for all the family's sizes, or one for each range of them in which other kernels win."""
        record, sizes, compiler = family.record, (forwards[-1].tokens, forwards[0].tokens), self._compiler
        small = self._merges.most_tokens(record, forwards)
        self._compile(record, sizes, is_small=record.tokens[1] <= small)  # which races its kernels
        ranges = [
            (a, b)
            for a, b in compiler.speeds.parts_of(sizes)
            if a <= record.tokens[1] and record.tokens[0] <= b
        ]
        if differs(self._agree, ranges):  # each replica has raced by itself
            ranges = [sizes]
        for least, most in reversed(ranges):
            alike = sorted(
                i for i in (*family.rehearsed, *family.between) if least <= forwards[i].tokens <= most
            )
            for is_small, some in itertools.groupby(alike, lambda i: forwards[i].tokens <= small):
                own = {i: forwards[i] for i in some}
                tokens = forwards[max(own)].tokens, forwards[min(own)].tokens
                is_all = len(ranges) == 1 and len(own) == len(alike)
                part = record if is_all else dataclasses.replace(record, tokens=tokens)
                yield self._right_plans(what, family, part, (least, most), own, is_small), [*own]

    def _right_plans(
        self,
        what: str,
        family: Family,
        record: Record,
        sizes: tuple[int, int],
        forwards: Mapping[int, Forward],
        is_small: bool,
    ) -> _Plans:
        """Each try goes without what was wrong, or slower, in the one before."""
        while True:
            plans = self._compile(record, sizes, is_small)
            try:
                with self._report.timed("the self-check"):
                    is_right = self._is_right(what, plans, family, forwards)
            except TrialFailed as failure:
                if not plans.script.trips:
                    raise
                self._merges.give_up_trips(str(failure))
                continue
            if is_right and plans.script.trips and may_race(self._compiler):
                largest = min(forwards)
                guide = Guide(self, plans, family, largest, forwards[largest].tokens)
                is_right = is_small = self._merges_win(guide, forwards[largest], sizes)
            if is_right:
                return plans

    def _merges_win(self, guide: Guide, forward: Forward, sizes: tuple[int, int]) -> bool:
        @functools.cache  # a start that has the verdict compiles no rival
        def rival() -> Guide:
            unmerged = dataclasses.replace(guide, plans=self._compile(guide.plans.record, sizes, False))
            self._prepared_check(unmerged, forward).run(unmerged.fused())
            return unmerged

        with self._report.timed("racing whole graphs"):
            refusal = self._tuner(guide, forward).why_not_merged(lambda: rival().fused())
        if refusal:
            self._merges.report_a_loss(refusal, guide.plans.record.tokens)
        return not refusal

    def _tuner(self, guide: Guide, forward: Forward) -> Tuner:
        key, check = self._key(guide.plans, [guide.tokens]), self._prepared_check(guide, forward)
        return Tuner(self._compiler, self._agree, forward, check, guide.fused, key)

    def _tune(self, plans: _Plans, guides: Mapping[Forward, Guide], model: nn.Module) -> None:
        """Races the middle size of each band."""
        for band in BANDS:
            if alike := [each for each in guides if band[0] <= each.tokens <= band[1]]:
                guide = guides[forward := alike[len(alike) // 2]]
                tuner = self._tuner(guide, forward)
                try:
                    plans.schedules[band] = tuner.schedule(model)
                except TrialFailed as failure:  # this size is unlike its neighbours, and is planned again
                    logger.info("The graph for %d tokens gets no schedule yet: %s", guide.tokens, failure)

    def can_add_to_dynamo(self, what: str, forward: Forward, in_pieces: bool = False) -> bool:
        """Whether a compiled forward has anything left to fuse, so that planning it is worth the time."""
        # The generator's smaller groups pay only inside a graph, and too little to rehearse prompts for.
        if self._compiler.device.generator and not in_pieces:
            return True
        with self._report.timed("rehearsals"):
            record = self._rehearse(what, forward, ())
        return bool(self._agree("it can" if record and record.hides_work() else None))

    def refuse(self, what: str, tokens: tuple[int, int] | None, why: str) -> None:
        """Says that some graphs are captured unfused."""
        sizes = f" for {' to '.join(map(str, dict.fromkeys(tokens)))} tokens" if tokens else ""
        reason = f"{what}{sizes} are captured without capture-time fusion, because {why}"
        logger.warning("%s", reason[0].upper() + reason[1:])
        self._report.remarks.append(
            Remark.miss("capture_fusion", Refusal(reason, _STILL_CAPTURED), tokens=tokens)
        )
        self.refusals.append(reason)

    def _rehearse(self, what: str, forward: Forward, attributes: Collection[int]) -> Record | None:
        forward.warm_up()
        rehearsal = Rehearsal(self._device.type, self._treatment, _is_source, forward.tokens, attributes)
        if failure := self._agree(failure_of(lambda: forward.run(rehearsal))):
            self.refuse(what, rehearsal.record.tokens, f"the rehearsal failed: {failure}")
            return None
        return rehearsal.record

    def _ranks_agree(self, what: str, choice: object) -> bool:
        """Every run of a forward may hold collectives, so the ranks must choose the same runs."""
        differ = differs(self._agree, choice)
        if differ:
            self.refuse(what, None, "the ranks' rehearsals differ, so they could not be checked together")
        return not differ

    def _compile(self, record: Record, sizes: tuple[int, int], is_small: bool) -> _Plans:
        compiler, scripts = self._compiler, list[Script]()
        trips = self._merges.agreed_trips(record, is_small)

        def jobs() -> list[SegmentJob]:
            scripts.append(self._script(record, trips))
            return [self._job(part, record.tokens, sizes) for part in scripts[-1].parts]

        programs, failure = [], None
        try:
            programs = compiler.compile(jobs)
        except CompilerError as error:
            failure = str(error)
        if failure := self._agree(failure):
            raise TrialFailed(failure)
        return _Plans(record, scripts[-1], programs)

    def _adopt(self, plans: _Plans, family: Family, model: nn.Module | None) -> str | None:
        """Readies plans that have passed, and reports them; with `model`, also what they leave of it."""
        try:
            for record in family.rehearsed.values():
                self._prepare_weights(plans, record)
            self._report.segments += len({*plans.programs} - self._described)
            self._describe(plans)
            if model is not None:
                segments = [program.compilation.leftovers for program in plans.programs]
                self._leftovers[id(model)] = leftovers.in_forward(segments, family.record.fences)
                self._report.opaque = [each for some in self._leftovers.values() for each in some]
        except Exception as error:
            return self._compiler.save_crash(error, {})
        return None

    def _script(self, record: Record, trips: Sequence[RoundTrip]) -> Script:
        rules = self._compiler.rules
        moves_buffers = "forward_copies" in rules or "dead_fills" in rules
        with self._report.timed("reading the rehearsal"):
            return write_script(record, moves_buffers, "repeated_work" in rules, self._merges.tails, trips)

    def _job(self, part: Part, tokens: tuple[int, int], sizes: tuple[int, int]) -> SegmentJob:
        """A segment whose sizes follow the batch is compiled for all `sizes`, and any other for its one."""
        least, most = tokens
        if least > 1 and self._compiler.device.generator:
            # One row needs no copy to be contiguous, so a kernel that wins at other sizes may lose there.
            sizes = max(sizes[0], 2), sizes[1]
        key = part.segment, tokens if least == most or not part.segment.fits_any_batch() else sizes
        if _identity(part) in self._plain:
            return dataclasses.replace(
                SegmentJob.of(part.segment, part.origins, self._device, key[1]), is_plain=True
            )
        if key not in self._jobs:
            wider = (
                job
                for (segment, (first, last)), job in self._jobs.items()
                if first <= least == most <= last
                and len(self._compiler.speeds.parts_of((first, last))) == 1
                and specialised(segment, most) == part.segment
            )
            self._jobs[key] = next(wider, None) or SegmentJob.of(
                part.segment, part.origins, self._device, key[1]
            )
        return self._jobs[key]

    def _prepare_weights(self, plans: _Plans, record: Record) -> None:
        """Packs and hoists this size's weights now. Inside the capture that work would only be recorded."""
        for part, program in zip(plans.script.parts, plans.programs, strict=True):
            program.from_weights([None, *map(record.weights.get, part.inputs)])

    def _guide_capture(self, plans: _Plans, family: Family, position: int, tokens: int) -> Guided:
        guided = self._guided(plans, family.rehearsed.get(position) or family.predicted(tokens))
        guided.is_capturing, guided.is_guess = True, position not in family.rehearsed
        if (schedule := plans.schedules.get(bands_of((tokens, tokens))[0])) and schedule.saved_us:
            guided.launcher = lambda: Scheduler(schedule, self._compiler.device)
        return guided

    def _guided(self, plans: _Plans, record: Record, witness: Witness | None = None) -> Guided:
        guided = Guided(
            *(self._device.type, self._treatment, record, plans.script, witness),
            plans=plans.programs,
            stand_ins=StandIns(self._device, self._compiler.device.forbid),
        )
        if self._merges.gathers:
            guided.on_merge = self._merges.report_a_gather
        return guided

    def _is_right(self, what: str, plans: _Plans, family: Family, forwards: Mapping[int, Forward]) -> bool:
        """Runs the plans before they are captured, and under the self-check compares them at both ends.

        If not, the segments at fault are to be compiled again without a rule.
        """
        compiler, rehearsed = self._compiler, [i for i in forwards if i in family.rehearsed] or [*forwards]
        guides = [
            Guide(self, plans, family, i, forwards[i].tokens)
            for i in dict.fromkeys([rehearsed[-1], rehearsed[0]])
        ]
        key = self._key(plans, [guide.tokens for guide in guides])
        has_passed = bool(key and compiler.cache and compiler.cache.has_passed(key))
        compares = compiler.options.self_check is SelfCheck.RUN and self._agree(
            None if has_passed else "not yet"
        )
        for guide in guides if compares else guides[:1]:
            check = self._prepared_check(guide, forwards[guide.position])
            if not compares:
                check.run(guide.fused())
            elif not self._keeps_all(what, check, guide):
                return False
        if compares and key and compiler.cache:
            compiler.cache.store_pass(key)
        return True

    def _prepared_check(self, guide: Guide, forward: Forward) -> ForwardCheck:
        self._prepare_weights(guide.plans, guide.record())
        if guide.position not in guide.family.rehearsed:
            forward.warm_up()
        return ForwardCheck(forward, guide.plans.script, self._device, self._agree)

    def _key(self, plans: _Plans, tokens: Sequence[int]) -> str | None:
        """Identifies these plans at these sizes, if a verdict on them can be stored."""
        key = self._compiler.verdict_key(plans.programs) if self._compiler.cache else None
        return key and digest([key, tokens, [program.job.key for program in plans.programs]])

    def _keeps_all(self, what: str, check: ForwardCheck, guide: Guide) -> bool:
        parts, errors = guide.script.parts, check.wrong_parts(guide.unfused, guide.fused)
        if not self._merges.survive(guide.script, errors):
            return False
        plain = {i for i in errors if guide.plans.programs[i].job.is_plain}
        if self._agree("some" if plain else None):
            # The model's own ops may differ between two runs, as where they read memory that nothing wrote.
            steady = sorted(plain - check.wrong_parts(guide.unfused, guide.unfused).keys())
            if failure := self._agree(described(parts[steady[0]], errors[steady[0]]) if steady else None):
                raise TrialFailed(f"the fused forward failed its self-check: {failure}")
        for i in sorted(errors.keys() - plain):
            if _identity(parts[i]) not in self._plain:
                reason = f"a segment of {what} runs unfused, because it failed its self-check: "
                reason += described(parts[i], errors[i])
                logger.warning("%s", reason[0].upper() + reason[1:])
                self._plain.add(_identity(parts[i]))
                self._report.remarks.append(
                    Remark.miss("capture_fusion", Refusal(reason, RUN_DOCTOR, "failed"))
                )
        return not self._agree("again" if errors.keys() - plain else None)

    def _describe(self, plans: _Plans) -> None:
        """Reports each segment where it first occurs, and not again for other sizes or a later capture."""
        report, dump, tokens = self._report, self._compiler.dump, plans.record.tokens
        new = {*plans.programs} - self._described
        self._described |= new
        if new:
            self._merges.report(plans.script, plans.record)
        for part, program in zip(plans.script.parts, plans.programs, strict=True):
            if program not in new or not part.segment.steps:
                continue
            compilation, piece = program.compilation, len(dump.pieces) if dump else None
            repeats = [Remark("repeated_work", "fused", None, source_of(origin)) for origin in part.repeats]
            remarks = [*compilation.remarks, *repeats]
            report.remarks += [dataclasses.replace(r, piece=piece, tokens=tokens) for r in remarks]
            if dump and compilation.history:
                with report.timed("this dump"):
                    dump.add(len(dump.pieces), compilation.history, tokens)


def _identity(part: Part) -> Hashable:
    """The same in every layer, and at every size."""
    return tuple(step.op for step in part.segment.steps), tuple(part.origins)


@functools.cache
def _is_source(path: str, is_inside_an_op: bool) -> bool:
    """Inside an opaque op the op's own line says most. Outside, it is the model's."""
    return not is_plumbing(path) and (is_inside_an_op or is_model_code(path))
