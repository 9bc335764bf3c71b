"""Compiles a model's graphs: each distinct one once, through the cache, with every kernel checked."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.compilation import Compilation
from ascend_compile.backend.crash import CompilerError, save_crash
from ascend_compile.backend.dump import Dump
from ascend_compile.backend.hoisted import HoistedValues
from ascend_compile.backend.job import Job, StandaloneJob, Unidentifiable, Untraceable
from ascend_compile.backend.pipeline import CUSTOM_PASS, PassCrash, Pipeline
from ascend_compile.backend.program import Program
from ascend_compile.backend.setbacks import Setbacks, differs
from ascend_compile.cache import Cache, source_digest
from ascend_compile.checks.cases import KernelCheck
from ascend_compile.checks.checker import Checker
from ascend_compile.checks.trial import Agree, DeviceFault, alone
from ascend_compile.devices.base import Device
from ascend_compile.fx import codec
from ascend_compile.options import Options, SelfCheck
from ascend_compile.passes.rule import Gate
from ascend_compile.report import CacheStatus, Remark, Report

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
        factors: Mapping[str, Any] | None = None,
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
        self._checker = Checker(device, report, cache, agree, self._setbacks.kernels)
        self._programs: dict[str, Program] = {}
        self._in_use: dict[Program, Callable[[], Compilation]] = {}
        """The programs of Dynamo's graphs, and how to compile each again."""
        self._uncached: str | None = None
        self._checks: list[KernelCheck] = []
        self._reported_crashes: set[str] = set()

    @property
    def rules(self) -> set[str]:
        return self._chosen - self._setbacks.passes.keys()

    def verdicts(self) -> list[tuple[KernelCheck, str | None]]:
        """Each self-check so far, and why its kernel was turned off, if it was."""
        return [(check, self._setbacks.kernels.get(check.kernel)) for check in self._checks]

    def compile(self, job: StandaloneJob, extra_pass: Callable[[Graph], None] | None = None) -> Program:
        """Compiles one of Dynamo's graphs. All ranks must call this together."""
        start, piece = time.process_time(), self.report.pieces
        try:
            key = job.key()
        except Unidentifiable as obstacle:
            key, self._uncached = None, str(obstacle)

        build = functools.partial(self._load_or_build, job, key, extra_pass)

        def attempt() -> list[Program]:
            name = key or f"piece {piece}"
            if name not in self._programs or self._programs[name].is_withdrawn:
                self._programs[name] = self._program(job, build)
            return [self._programs[name]]

        try:
            (program,) = self.together(attempt)
        except CompilerError as error:
            program = Program(job, self._unchanged(job, str(error)))
        self._in_use[program] = build
        self._record(program.compilation, piece, job)
        if self.dump and program.compilation.history:
            with self.report.timed("this dump"):
                self.dump.add(piece, program.compilation.history, job.tokens)
        self.report.compile_cpu_seconds += time.process_time() - start
        return program

    def compile_segment(self, job: Job) -> Program:
        """Compiles a segment of a rehearsed forward, inside `together`. Nothing is stored."""

        def build() -> Compilation:
            with job.traced(self.report) as traced:
                return self._pipeline(keeps_history=bool(self.dump)).optimise(traced)

        start = time.process_time()
        program = self._program(job, build)
        self.report.compile_cpu_seconds += time.process_time() - start
        return program

    def together(self, attempt: Callable[[], list[Program]]) -> list[Program]:
        """Has each rank compile its own graphs, again and again until none uses what another has given up.

        The ranks' graphs may differ in any way, so they talk only here, between attempts. If one cannot
        compile at all, each raises the same CompilerError or DeviceFault.
        """
        while True:
            programs = self._on_every_rank(attempt)
            self._check_collectives(programs)
            news, rules = self._setbacks.share(self._agree), self.rules
            for program in programs:
                compilation = program.compilation
                program.is_withdrawn = (
                    program.rules != rules
                    or any(check.kernel in news for check in compilation.checks)
                    or any(kernel in self._setbacks.kernels for kernel in compilation.collectives)
                )
            if not self._agree("again" if any(program.is_withdrawn for program in programs) else None):
                self._report_crashes()
                return programs

    def go_without(self, name: str, why: str) -> None:
        """Leaves a pass out of every program so far, and of those to come. All ranks call this together."""
        logger.warning("Going on without %s, because %s", name, why)
        self._setbacks.passes[name] = why
        old = {program: build for program, build in self._in_use.items() if not program.compilation.unchanged}
        fresh = self.together(lambda: [self._program(program.job, build) for program, build in old.items()])
        for program, again in zip(old, fresh, strict=True):
            program.use(again.compilation)

    def recompile(self, gate: Gate) -> list[Any]:
        """Give every program just the rewrites that `gate` allows. Captured graphs keep the old ones."""
        pipeline = self._pipeline(gate=gate)
        programs = [program for program in self._in_use if not program.compilation.unchanged]
        for program in programs:
            with program.job.traced(self.report) as traced:
                program.use(pipeline.optimise(traced))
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
            checks = self._checker.untried(checks, self._software())
        if differs(self._agree, (kernels, [(each.kernel, each.batches) for each in checks])):
            for kernel in sorted({*kernels} - self._setbacks.kernels.keys()):
                self._setbacks.kernels[kernel] = f"{kernel} must run on all ranks, and their graphs differ"
                logger.warning("A fusion is off, because %s", self._setbacks.kernels[kernel])
        else:
            self._self_check(checks)

    def _pipeline(self, **how: Any) -> Pipeline:
        rejected = self._setbacks.kernels
        return Pipeline(
            self.device,
            self.rules,
            self.options.self_check is not SelfCheck.OFF,
            self.report,
            rejected,
            hoists=bool(self.hoisted),
            **how,
        )

    def _program(self, job: Job, build: Callable[[], Compilation]) -> Program:
        """The checks are stored with a compilation, so a warm start runs them too, and in the same order."""
        while True:
            rejected = len(self._setbacks.kernels)
            try:
                compilation = build()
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
        self._setbacks.passes[name] = what

    def save_crash(self, error: Exception, sources: Mapping[str, str]) -> str:
        context = {"device": self.device.name, "rules": sorted(self.rules), **self._factors}
        return save_crash(error, sources, self.options, context)

    def _report_crashes(self) -> None:
        for name in sorted(self._setbacks.passes.keys() - self._reported_crashes):
            self.report.remarks.append(Remark(name, "missed", self._setbacks.passes[name], None))
            self._reported_crashes.add(name)

    def _self_check(self, checks: Sequence[KernelCheck]) -> None:
        self._checks += checks
        for check in checks if self.options.self_check is SelfCheck.RUN else ():
            with self.report.timed("the self-check"):
                self._checker.check(check, self._software())

    def _unchanged(self, job: StandaloneJob, reason: str) -> Compilation:
        logger.warning("A graph runs unchanged, because %s", reason)
        self._uncached = "a graph runs unchanged"
        return Compilation.leaving_unchanged(job.original(), reason)

    def _load_or_build(
        self, job: StandaloneJob, key: str | None, extra_pass: Callable[[Graph], None] | None
    ) -> Compilation:
        if extra_pass:
            key, self._uncached = None, "a custom pass is set, and its code may change"
        factors = self._cache_factors() if self.cache else {}
        pipeline = self._pipeline(extra_pass=extra_pass, keeps_history=bool(self.dump))
        try:
            job.admit()
            with self.report.timed("the cache"):
                stored = self.cache.load(key, factors, Compilation.from_json) if self.cache and key else None
            if stored and (stored.history or not self.dump):
                return stored
            with job.traced(self.report) as traced:
                compilation = pipeline.optimise(traced)
        except Untraceable as obstacle:
            return self._unchanged(job, str(obstacle))
        if self.cache and key:
            try:
                self.cache.store(key, factors, compilation.to_json())
            except codec.Unencodable as obstacle:
                self._uncached = str(obstacle)
        return compilation

    def _cache_factors(self) -> dict[str, Any]:
        options = self.options.as_json()
        return {
            **{name: value for name, value in options.items() if not name.endswith("_dir")},
            **self._software(),
            **{f"the self-check verdict of {kernel}": "failed" for kernel in self._setbacks.kernels},
            "whether values can be hoisted": bool(self.hoisted),
            "the set of rules": sorted(self.rules),
        }

    def _software(self) -> dict[str, Any]:
        versions = {"ascend_compile's code": source_digest(), "torch": str(torch.__version__)}
        return {**self.device.factors(), **self._factors, **versions, **catalogue().sources}

    def _record(self, compilation: Compilation, piece: int, job: StandaloneJob) -> None:
        report = self.report
        report.pieces, report.distinct_pieces = piece + 1, len(self._in_use)
        report.remarks += [
            dataclasses.replace(remark, piece=piece, tokens=job.tokens) for remark in compilation.remarks
        ]
        report.memory.before = max(report.memory.before, compilation.peak_bytes[0])
        report.memory.after = max(report.memory.after, compilation.peak_bytes[1])
        if self._uncached or not self.cache:
            report.cache = CacheStatus("off", self._uncached or "it is disabled")
        else:
            report.cache = self.cache.status


def enabled_rules(options: Options) -> set[str]:
    by_level = {name for name, level in catalogue().levels.items() if level <= options.level}
    if options.executor == "torchair":  # which has no converter for a generated kernel
        by_level.discard("generate")
    return (by_level | options.enable) - options.disable if options.level else set()
