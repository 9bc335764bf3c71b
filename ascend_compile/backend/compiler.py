"""Compiles a model's graphs: each distinct one once, through the cache, with every kernel checked."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.checker import Checker
from ascend_compile.backend.compilation import Compilation
from ascend_compile.backend.crash import save_crash
from ascend_compile.backend.dump import Dump
from ascend_compile.backend.job import Job
from ascend_compile.backend.kernel_checks import KernelCheck
from ascend_compile.backend.pipeline import PassCrash, Pipeline
from ascend_compile.backend.segment_job import SegmentJob
from ascend_compile.cache import Cache, digest, source_digest
from ascend_compile.devices.base import Device
from ascend_compile.devices.self_check import Agree, alone
from ascend_compile.fx import codec
from ascend_compile.fx.admission import Untraceable, admit
from ascend_compile.fx.fingerprint import Unidentifiable, fingerprint
from ascend_compile.graph_capture.derived import DerivedWeights
from ascend_compile.options import Options
from ascend_compile.passes.rule import Gate
from ascend_compile.report import CacheStatus, Report

logger = logging.getLogger(__name__)


class Program:
    """A compilation, ready to run."""

    def __init__(self, job: Any, compilation: Compilation, derived: DerivedWeights) -> None:
        self.job, self._derived = job, derived
        self.use(compilation)

    def use(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.run: Callable[..., Any] = compilation.module.forward
        self._folds = [(i, digest(recipe), _runnable(recipe)) for i, recipe in compilation.folds]

    def folded(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return [self._derived.get(args[i], name, recipe) for i, name, recipe in self._folds]

    def fake_folded(self, fakes: Sequence[Any]) -> list[torch.Tensor]:
        return [recipe(fakes[i]) for i, _, recipe in self._folds]

    def __call__(self, *args: Any) -> Any:
        return self.run(*args, *self.folded(args))


class Compiler:
    """Turns the Dynamo graphs of one model into programs, and records what became of each."""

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
    ) -> None:
        """`rules` overrides the level's. `agree` turns this rank's self-check failure into any rank's."""
        self.options, self.device, self.report, self.cache = options, device, report, cache
        self.dump, self.derived = dump, DerivedWeights(device.weight_versions, device.keep)
        self.rules = enabled_rules(options) if rules is None else rules
        self._factors, self._checker = factors or {}, Checker(device, report, cache, agree)
        self._programs: dict[str, Program] = {}
        self._uncached: str | None = None
        self._checks: list[KernelCheck] = []

    def verdicts(self) -> list[tuple[KernelCheck, str | None]]:
        """Each self-check so far, and why its kernel was turned off, if it was."""
        return [(check, self._checker.rejected.get(check.kernel)) for check in self._checks]

    def compile(self, job: Job, extra_pass: Callable[[Graph], None] | None = None) -> Program:
        start = time.process_time()
        piece = self.report.pieces
        try:
            key = digest(
                [
                    fingerprint(job.dynamo, job.inputs),
                    sorted(job.weights),
                    sorted(job.attributes),
                    job.tokens,
                    job.exact_results,
                ]
            )
        except Unidentifiable as obstacle:
            key, self._uncached = None, str(obstacle)
        if key not in self._programs:
            program = Program(
                job, self._checked(lambda: self._load_or_build(job, key, extra_pass)), self.derived
            )
            self._programs[key or f"piece {piece}"] = program
        else:
            program = self._programs[key]
        self._record(program.compilation, piece, job)
        if self.dump and program.compilation.history:
            with self.report.timed("this dump"):
                self.dump.add(piece, program.compilation.history, job.tokens)
        self.report.compile_cpu_seconds += time.process_time() - start
        return program

    def compile_segment(self, job: SegmentJob) -> Program:
        """Compiles a segment of a rehearsed forward. Nothing is stored. Raises PassCrash."""

        def build() -> Compilation:
            with job.traced(self.report) as traced:
                return self._pipeline(keeps_history=bool(self.dump)).optimise(traced)

        start = time.process_time()
        program = Program(job, self._checked(build), self.derived)
        self.report.compile_cpu_seconds += time.process_time() - start
        return program

    def recompile(self, gate: Gate) -> list[Job]:
        """Give every program just the rewrites that `gate` allows. Captured graphs keep the old ones."""
        pipeline = self._pipeline(gate=gate)
        programs = [program for program in self._programs.values() if not program.compilation.unchanged]
        for program in programs:
            with program.job.traced(self.report) as traced:
                program.use(pipeline.optimise(traced))
        return [program.job for program in programs]

    def _pipeline(self, **how: Any) -> Pipeline:
        rejected = self._checker.rejected
        return Pipeline(self.device, self.rules, self.options.self_check, self.report, rejected, **how)

    def _checked(self, build: Callable[[], Compilation]) -> Compilation:
        """The checks are stored with a compilation, so a warm start runs them too, and in the same order."""
        while True:
            rejected = len(self._checker.rejected)
            compilation = build()
            self._self_check(compilation)
            if len(self._checker.rejected) == rejected:
                return compilation

    def _self_check(self, compilation: Compilation) -> None:
        self._checks += compilation.checks
        for check in compilation.checks:
            with self.report.timed("the self-check"):
                self._checker.check(check, self._software())

    def _load_or_build(
        self, job: Job, key: str | None, extra_pass: Callable[[Graph], None] | None
    ) -> Compilation:
        if extra_pass:
            key, self._uncached = None, "a custom pass is set, and its code may change"
        factors = self._cache_factors() if self.cache else {}
        pipeline = self._pipeline(extra_pass=extra_pass, keeps_history=bool(self.dump))
        try:
            admit(job.dynamo)  # the modes that it reads are not part of the key
            with self.report.timed("the cache"):
                stored = self.cache.load(key, factors, Compilation.from_json) if self.cache and key else None
            if stored and (stored.history or not self.dump):
                return stored
            with job.traced(self.report) as traced:
                compilation = pipeline.optimise(traced)
        except PassCrash as crash:
            context = {"device": self.device.name, "rules": sorted(self.rules), **self._factors}
            raise save_crash(crash, job, self.options, context) from crash.__cause__
        except Untraceable as obstacle:
            logger.warning("A graph runs unchanged, because %s", obstacle)
            self._uncached = "a graph runs unchanged"
            return Compilation.leaving_unchanged(job.dynamo, str(obstacle))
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
            **{f"the self-check verdict of {kernel}": "failed" for kernel in self._checker.rejected},
            "the set of rules": sorted(self.rules),
        }

    def _software(self) -> dict[str, Any]:
        versions = {"ascend_compile's code": source_digest(), "torch": str(torch.__version__)}
        return {**self.device.factors(), **self._factors, **versions, **catalogue().sources}

    def _record(self, compilation: Compilation, piece: int, job: Job) -> None:
        report = self.report
        report.pieces, report.distinct_pieces = piece + 1, len(self._programs)
        report.remarks += [
            dataclasses.replace(remark, piece=piece, tokens=job.tokens) for remark in compilation.remarks
        ]
        report.memory.before = max(report.memory.before, compilation.peak_bytes[0])
        report.memory.after = max(report.memory.after, compilation.peak_bytes[1])
        if self._uncached or not self.cache:
            report.cache = CacheStatus("off", self._uncached or "it is disabled")
        else:
            report.cache = self.cache.status


def _runnable(recipe: list[Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    forward = codec.decode(recipe).forward
    return lambda weight: forward(weight)[0]


def enabled_rules(options: Options) -> set[str]:
    by_level = {name for name, level in catalogue().levels.items() if level <= options.level}
    if options.executor == "torchair":  # which has no converter for a generated kernel
        by_level.discard("generate")
    return (by_level | options.enable) - options.disable if options.level else set()
