"""Compiles a model's graphs: each distinct one once, through the cache, with every kernel checked."""

import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.compilation import Compilation
from ascend_compile.backend.crash import SEND_THE_FOLDER, CompilerError, save_crash
from ascend_compile.backend.dump import Dump
from ascend_compile.backend.hoisted import HoistedValues
from ascend_compile.backend.job import Job, Unidentifiable, Untraceable
from ascend_compile.backend.pipeline import CUSTOM_PASS, PassCrash, Pipeline
from ascend_compile.backend.program import Program
from ascend_compile.backend.setbacks import Setbacks, differs
from ascend_compile.cache import Cache, digest, source_digest
from ascend_compile.checks.cases import KernelCheck
from ascend_compile.checks.checker import Checker
from ascend_compile.checks.speeds import Speeds
from ascend_compile.checks.trial import Agree, DeviceFault, alone
from ascend_compile.devices.base import Device
from ascend_compile.fx import codec
from ascend_compile.options import Options, SelfCheck
from ascend_compile.passes.rule import Gate, open_gate
from ascend_compile.report import CacheStatus, Refusal, Remark, Report

logger = logging.getLogger(__name__)


class Compiler:
    """Turns the graphs of one model into programs, and records what became of each.

    A failure of ours never stops the model. A pass that crashes and a kernel that fails its check are left
    out from then on, and a graph that still cannot be compiled runs as it is.
    """

    def __init__(
        self,
        options: Options,
        device: Device,
        report: Report,
        cache: Cache | None,
        rules: Collection[str] | None = None,
        factors: Mapping[str, object] | None = None,
        agree: Agree = alone,
        dump: Dump | None = None,
        hoisted: HoistedValues | None = None,
    ) -> None:
        """`rules` overrides the level's. `agree` spans the ranks that compile together.

        Only a caller that keeps `hoisted` current may pass it.
        """
        self.hoisted = hoisted
        self.options, self.device, self.report, self.cache, self.dump = options, device, report, cache, dump
        self._chosen = enabled_rules(options) if rules is None else set(rules)
        self._factors, self._agree, self._setbacks = factors or {}, agree, Setbacks()
        self.speeds = Speeds(report, cache, device.batch_invariant)
        self._checker = Checker(device, cache, agree, self._setbacks.kernels, self.speeds)
        self.captured_sizes: Callable[[], Collection[int]] = tuple
        """Gives the batches that will be captured, at each of which a kernel is checked."""
        self._programs: dict[str, Program] = {}
        self._uncached: str | None = None
        self._checks: list[KernelCheck] = []
        self._reported_crashes: set[str] = set()

    @property
    def rules(self) -> set[str]:
        return self._chosen - self._setbacks.passes.keys()

    def verdicts(self) -> list[tuple[KernelCheck, Refusal | None]]:
        """Each self-check so far, and why its kernel was turned off, if it was."""
        return [(check, self._rejected(check.tokens).get(check.kernel)) for check in self._checks]

    def verdict_key(self, programs: Sequence[Program]) -> str | None:
        """Identifies all that these programs launch, down to the machine code, if anything can."""
        keys = [(_key(program.job)[0], self._cache_factors(program.job)) for program in set(programs)]
        checks = (check for program in programs for check in program.compilation.checks)
        binaries = {check.identity: self._checker.binaries.get(check.identity) for check in checks}
        return digest([sorted(map(digest, keys)), binaries]) if all(key for key, _ in keys) else None

    def key_of(self, *facts: object) -> str:
        """Identifies a verdict on these facts, for this software, device and options."""
        return digest([repr(facts), self._settings, sorted(self.rules)])

    def _rejected(self, tokens: Sequence[int] | None) -> dict[str, Refusal]:
        return self.speeds.slower(tokens) | self._setbacks.kernels

    def compile(self, jobs: Callable[[], Sequence[Job]]) -> list[Program]:
        """Compiles Dynamo's pieces, or the segments of a forward. All ranks must call this together.

        It asks for the `jobs` again whenever a rule has been given up. Raises CompilerError.
        """
        start = time.process_time()
        try:
            return self._together(lambda: [self._shared(job) for job in jobs()])
        finally:
            self.report.compile_cpu_seconds += time.process_time() - start

    def unchanged(self, job: Job, refusal: Refusal) -> Compilation:
        logger.warning("A graph runs unchanged, because %s", refusal.reason)
        self._note_cache("a graph runs unchanged")
        original = job.original()
        assert original
        return Compilation.leaving_unchanged(original, refusal)

    def programs(self, captured: bool) -> list[Program]:
        """Those of one front end."""
        return [program for program in self._programs.values() if program.job.captured == captured]

    def _shared(self, job: Job) -> Program:
        """Equal jobs have one program."""
        name = _key(job)[0] or str(id(job))
        if name not in self._programs or self._programs[name].is_withdrawn:
            if name in self._programs and not job.captured:  # an earlier piece may still run it
                self._programs[str(id(self._programs[name]))] = self._programs[name]
            self._programs[name] = self._program(job)
        return self._programs[name]

    def _together(self, attempt: Callable[[], list[Program]]) -> list[Program]:
        """Has each rank compile its own graphs, again and again until none uses what another has given up.

        The ranks' graphs may differ in any way, so they talk only here, between attempts. If one cannot
        compile at all, each raises the same CompilerError or DeviceFault.
        """
        while True:
            programs = self._on_every_rank(attempt)
            self._check_collectives(programs)
            self._setbacks.share(self._agree)
            self.speeds.decide(self._agree)
            for program in programs:
                compilation = program.compilation
                used = {*compilation.collectives, *(check.kernel for check in compilation.checks)}
                is_refused = not used.isdisjoint(self._rejected(program.job.tokens))
                program.is_withdrawn = is_refused or program.rules != self.rules
            if not self._agree("again" if any(program.is_withdrawn for program in programs) else None):
                self._report_crashes()
                return programs

    def go_without(self, name: str, why: Refusal) -> None:
        """Leaves a pass out of every piece so far, and of all to come. All ranks call this together."""
        logger.warning("Going on without %s, because %s", name, why.reason)
        self._setbacks.passes[name] = why
        old = [program for program in self.programs(captured=False) if not program.compilation.unchanged]
        fresh = self._together(lambda: [self._program(program.job) for program in old])
        for program, again in zip(old, fresh, strict=True):
            program.use(again.compilation)

    def recompile(self, gate: Gate, captured: bool) -> list[Job]:
        """Gives one front end's programs just the rewrites that `gate` allows. Graphs keep the old ones."""
        programs = [program for program in self.programs(captured) if not program.compilation.unchanged]
        for program in programs:
            with program.job.traced(self.report) as traced:
                program.use(self._pipeline(program.job, gate=gate).optimise(traced))
        return [program.job for program in programs]

    def _on_every_rank(self, attempt: Callable[[], list[Program]]) -> list[Program]:
        programs, fault, failure = [], None, None
        try:
            programs = attempt()
        except DeviceFault as error:
            fault = str(error)
        except CompilerError as error:
            failure = str(error)
        except PassCrash as crash:  # the user's own pass, without which the model may not be right
            raise crash.__cause__ or crash from None
        except Exception as error:
            failure = self.save_crash(error, {})
        if self._agree(fault or failure):
            if fault := self._agree(fault):
                raise DeviceFault(fault)
            raise CompilerError(self._agree(failure))
        return programs

    def _check_collectives(self, programs: Sequence[Program]) -> None:
        """A kernel that holds a collective runs on all ranks at once, in its check as in the model."""
        kernels = [kernel for program in programs for kernel in program.compilation.collectives]
        checks = [check for program in programs for check in program.compilation.checks]
        if checks := [each for each in checks if each.is_collective]:
            checks = self._checker.untried(checks)
        if differs(self._agree, (kernels, [(each.kernel, each.batches()) for each in checks])):
            for kernel in sorted({*kernels} - self._setbacks.kernels.keys()):
                reason = f"{kernel} must run on all ranks, and their graphs differ"
                logger.warning("A fusion is off, because %s", reason)
                self._setbacks.kernels[kernel] = Refusal(reason)
        else:
            self._self_check(checks)

    def _pipeline(self, job: Job, keeps_history: bool = False, gate: Gate = open_gate) -> Pipeline:
        return Pipeline(
            self.device,
            () if job.is_plain else self.rules,
            self.options.self_check is not SelfCheck.OFF,
            self.report,
            self._rejected(job.tokens),
            hoists=bool(self.hoisted),
            keeps_history=keeps_history,
            gate=gate,
        )

    def _program(self, job: Job) -> Program:
        """The checks are stored with a compilation, so a warm start runs them too, and in the same order."""
        while True:
            rejected = len(self._setbacks.kernels)
            try:
                compilation = self._load_or_build(job)
                self._self_check([check for check in compilation.checks if not check.is_collective])
            except DeviceFault:
                raise
            except Exception as error:
                self._give_up(error, job)
                continue
            if len(self._setbacks.kernels) == rejected:
                return Program(job, compilation, self.rules, self.device.packed, self.hoisted)

    def _give_up(self, error: Exception, job: Job) -> None:
        """Leaves out the pass that crashed, or raises CompilerError if no compilation can do without it."""
        name = error.name if isinstance(error, PassCrash) else None
        if name == CUSTOM_PASS:
            raise error
        what = self.save_crash(error, job.sources())
        if name not in self.rules:
            raise CompilerError(what) from error
        logger.warning("Going on without %s, because %s", name, what)
        self._setbacks.passes[name] = Refusal(what, SEND_THE_FOLDER, "failed")

    def save_crash(self, error: Exception, sources: Mapping[str, str]) -> str:
        context = {"device": self.device.name, "rules": sorted(self.rules), **self._factors}
        return save_crash(error, sources, self.options, context)

    def _report_crashes(self) -> None:
        for name in sorted(self._setbacks.passes.keys() - self._reported_crashes):
            self.report.remarks.append(Remark.miss(name, self._setbacks.passes[name]))
            self._reported_crashes.add(name)

    def _self_check(self, checks: Sequence[KernelCheck]) -> None:
        self._checks += checks
        if checks and (how := self.options.self_check) in (SelfCheck.RUN, SelfCheck.TIME):
            if untried := {check.kernel for check in self._checker.untried(checks)}:
                logger.info("Checking and timing %s", ", ".join(sorted(untried)))
            with self.report.timed("the self-check"):
                for check in checks:
                    self._checker.check(check, self._software, self.captured_sizes(), how is SelfCheck.RUN)

    def _load_or_build(self, job: Job) -> Compilation:
        key, uncached = _key(job)
        if job.extra_pass:
            key, uncached = None, "a custom pass is set, and its code may change"
        factors = self._cache_factors(job) if self.cache else {}
        try:
            job.admit()
            with self.report.timed("the cache"):
                stored = self.cache.load(key, factors, Compilation.from_json) if self.cache and key else None
            self._note_cache(uncached)
            if stored and (stored.history or not self.dump):
                return stored
            with job.traced(self.report) as traced:
                compilation = self._pipeline(job, keeps_history=bool(self.dump)).optimise(traced)
        except Untraceable as obstacle:
            return self.unchanged(job, obstacle.refusal)
        if self.cache and key:
            try:
                self.cache.store(key, factors, compilation.to_json())
            except codec.Unencodable as obstacle:
                self._note_cache(str(obstacle))
        return compilation

    def _note_cache(self, obstacle: str | None) -> None:
        self._uncached = obstacle or self._uncached
        if self._uncached or not self.cache:
            self.report.cache = CacheStatus("off", self._uncached or "it is disabled")
        else:
            self.report.cache = self.cache.status

    def _cache_factors(self, job: Job) -> dict[str, object]:
        return {
            **self._settings,
            **{f"the self-check verdict of {kernel}": "failed" for kernel in self._rejected(job.tokens)},
            "whether values can be hoisted": bool(self.hoisted),
            "the set of rules": [] if job.is_plain else sorted(self.rules),
        }

    @property
    def _settings(self) -> dict[str, object]:
        options = self.options.as_json()
        return {name: value for name, value in options.items() if not name.endswith("_dir")} | self._software

    @functools.cached_property
    def _software(self) -> dict[str, object]:
        versions = {"ascend_compile's code": source_digest(), "torch": str(torch.__version__)}
        return {**self.device.factors(), **self._factors, **versions, **catalogue().sources}


def _key(job: Job) -> tuple[str | None, str | None]:
    """The job's key, or else why it has none."""
    try:
        return job.key, None
    except Unidentifiable as obstacle:
        return None, str(obstacle)


def enabled_rules(options: Options) -> set[str]:
    by_level = {name for name, level in catalogue().levels.items() if level <= options.level}
    if options.executor == "torchair":  # which can neither convert a Triton kernel nor make it static
        by_level.discard("generate")
    return (by_level | options.enable) - options.disable if options.level else set()
