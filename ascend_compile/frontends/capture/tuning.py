"""Lets the device choose a forward's schedule: it races whole graphs, with each rule off and on."""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile import tolerances
from ascend_compile.backend.compiler import Compiler
from ascend_compile.backend.setbacks import differs
from ascend_compile.cache import digest
from ascend_compile.checks.checker import RUN_DOCTOR
from ascend_compile.checks.forward import error_of
from ascend_compile.checks.race import pooled, race
from ascend_compile.checks.replay import Snapshot
from ascend_compile.checks.trial import Agree, gathered
from ascend_compile.devices.base import Device, Laps
from ascend_compile.frontends.capture.following.guided import Guided
from ascend_compile.frontends.capture.forward_check import Forward, ForwardCheck, TrialFailed
from ascend_compile.graph_capture.observer import storage_id, tensors_in
from ascend_compile.options import SelfCheck
from ascend_compile.report import Refusal, Remark, Timing
from ascend_compile.schedule.overlap import overlap
from ascend_compile.schedule.prefetch import prefetch
from ascend_compile.schedule.scheduler import Scheduler, still_there
from ascend_compile.schedule.step import Call, Listener, Schedule, StepGraph
from ascend_compile.timing.chips import CHIPS, launch_us

logger = logging.getLogger(__name__)

RULES = "overlap", "prefetch"
_MERGE = "merge_collectives"
_SHARES = 0.5, 1.0
"""Of each idle stretch, for a prefetch."""
_BARS = {**dict.fromkeys(RULES, 0.99), _MERGE: 1.0}
"""The most that a graph may take with each rule. A merge races at its largest size, where it gains least."""
_WORTH_A_RACE = 0.005
_FASTER_WITHOUT = "Nothing: your device is faster without it."


@dataclass
class _Entrant:
    """A forward's plans with a schedule, and what its graph gave and needs, once it has been captured."""

    fused: Callable[[], Guided]
    schedule: Schedule = field(default_factory=Schedule)
    replay: Callable[[], object] | None = None
    results: list[Tensor] = field(default_factory=list)
    given: Collection[torch.UntypedStorage] = ()


class _Keeping(Scheduler):
    """Keeps what a graph needs to be replayed after its run, and the tensors that it changes."""

    def __init__(self, schedule: Schedule, device: Device, visible: Callable[[Tensor], Tensor]) -> None:
        super().__init__(schedule, device)
        self._visible = visible
        self._read: dict[int, StorageWeakRef] = {}
        self._written: list[tuple[int, Tensor]] = []
        """Neither keeps the forward's own buffers from being used again."""
        self.last: list[Tensor] = []
        self.given: list[torch.UntypedStorage] = []
        self.updated: list[Tensor] = []

    def launch(self, call: Call, run: Callable[[], object]) -> object:
        self._read |= {storage_id(x): StorageWeakRef(x.untyped_storage()) for x in call.reads}
        written = call.writes if call.is_known else ()
        # A cache is cut first. Its weak reference has another storage, and would be copied whole.
        self._written += [
            (storage_id(x), self._device.timing_pool.weak_ref(self._visible(x))) for x in written
        ]
        result = super().launch(call, run)
        self.last = [x for x in (*tensors_in(result), *call.writes) if x.is_floating_point()] or self.last
        return result

    def finish(self) -> None:
        super().finish()
        self.given = still_there(self._read.values())
        self.updated = [x for storage, x in self._written if not self._read[storage].expired()]


class Tuner:
    """Chooses for one size, and so for its neighbours. All ranks make the same runs and the same choice."""

    def __init__(
        self,
        compiler: Compiler,
        agree: Agree,
        forward: Forward,
        check: ForwardCheck,
        fused: Callable[[], Guided],
        key: str | None,
    ) -> None:
        """`key` identifies the forward's plans, if verdicts on them can be stored."""
        self._compiler, self._device, self._agree = compiler, compiler.device, agree
        self._forward, self._check, self._fused, self._key = forward, check, fused, key
        self._chip = CHIPS.get(self._device.chip, CHIPS["A3"])

    def schedule(self, model: torch.nn.Module) -> Schedule:
        graph, best = self._listen(model), _Entrant(self._fused)
        step_us = sum(launch_us(launch.work, self._chip) for launch in graph.launches)
        for rule in (rule for rule in RULES if rule in self._compiler.rules):
            base, is_forced = best.schedule, rule in self._compiler.options.enable
            tried = [overlap(graph, self._chip)] if rule == "overlap" else []
            tried = tried or [prefetch(graph, self._chip, base, share) for share in _SHARES[is_forced:]]
            refusal, least = None, 0 if is_forced else _WORTH_A_RACE * step_us
            for number, schedule in enumerate(tried):
                if self._agree("worth it" if schedule.saved_us > least else None):
                    new = _Entrant(self._fused, schedule)
                    refusal = self._why_not(rule, number, new, best, is_forced)
                    best = best if refusal else new
            self._report(rule, best.schedule is not base, refusal)
        return best.schedule

    def why_not_merged(self, unmerged: Callable[[], Guided]) -> Refusal | None:
        """Races our plans against those that keep their round trips."""
        is_forced = _MERGE in self._compiler.options.enable
        return self._why_not(_MERGE, 0, _Entrant(self._fused), _Entrant(unmerged), is_forced)

    def _listen(self, model: torch.nn.Module) -> StepGraph:
        stream, follower = torch.accelerator.current_stream(), self._fused()
        weights = {*map(storage_id, model.parameters())}
        listener = Listener(weights, lambda: torch.accelerator.current_stream() == stream)
        follower.launcher = lambda: listener
        self._check.run(follower)
        return listener.graph

    def _why_not(
        self, rule: str, number: int, new: _Entrant, old: _Entrant, is_forced: bool
    ) -> Refusal | None:
        counts = [(len(x.schedule.moved), len(x.schedule.prefetches)) for x in (new, old)]
        key, cache = self._key and digest([self._key, rule, number, counts]), self._compiler.cache
        stored = cache.load_timings(key) if cache and key else None
        try:
            (timing,) = [self._race(rule, new, old)] if differs(self._agree, stored) or not stored else stored
        except TrialFailed as failure:
            return Refusal(f"the graph with {rule} failed its self-check: {failure}", RUN_DOCTOR, "failed")
        self._compiler.report.timings.append(timing)
        share = timing.kernel_us / timing.original_us
        times = f"{timing.kernel_us / 1000:.2f} ms against {timing.original_us / 1000:.2f} ms"
        logger.info("With %s, the graph for %d tokens takes %s", rule, timing.tokens, times)
        if cache and key:
            cache.store_timings(key, [timing])
        reason = f"the graph for {timing.tokens} tokens gained too little from {rule}: {times}"
        return None if is_forced or share <= _BARS[rule] else Refusal(reason, _FASTER_WITHOUT, "slower")

    def _race(self, rule: str, new: _Entrant, old: _Entrant) -> Timing:
        """A step takes as long as its slowest rank."""
        mine: list[str] = []

        def laps(calls: int) -> Laps:
            replays = [functools.partial(_repeat, each.replay, calls) for each in (new, old)]
            return functools.partial(self._device.laps, replays)

        def time_both() -> None:
            rounds = race(laps, 1, _BARS[rule], lambda more: bool(self._agree("more" if more else None)))
            mine.append(json.dumps(pooled([rounds])))

        if not old.replay:
            self._capture(old, lambda: None)
        self._capture(new, time_both)
        # Other plans round differently, and are compared segment by segment before they race.
        if self._compiler.options.self_check is SelfCheck.RUN and new.fused is old.fused:
            pairs = itertools.zip_longest(new.results, old.results)
            error = max(itertools.starmap(error_of, pairs), default=0) / tolerances.NARROW_ROW
            if failure := self._agree(f"its error is {error:.3g} times the tolerance" if error > 1 else None):
                raise TrialFailed(failure)
        slowest = map(max, zip(*map(json.loads, gathered(self._agree, mine[0])), strict=True))
        return Timing(rule, "the whole graph", self._forward.tokens, *slowest)

    def _capture(self, contender: _Entrant, then: Callable[[], None]) -> None:
        """Replays the graph, and calls `then`, while the made-up batch is still in place."""
        follower, kept = contender.fused(), list[_Keeping]()

        def launcher() -> _Keeping:
            kept.append(_Keeping(contender.schedule, self._device, self._forward.visible))
            return kept[0]

        @contextlib.contextmanager
        def captured() -> Iterator[None]:
            try:
                with self._device.timing_pool.capture() as graph:
                    yield
            except Exception:
                self._agree("its capture failed")  # so that no other rank replays alone
                raise
            if self._agree(follower.departure):
                raise RuntimeError("its capture failed on some rank")
            before = Snapshot({str(i): x for i, x in enumerate(kept[0].updated)})
            contender.replay, contender.given = graph.replay, kept[0].given
            graph.replay()
            contender.results = [self._forward.visible(x).cpu() for x in kept[0].last]
            then()
            before.restore()

        follower.launcher = launcher
        self._check.run(follower, self._forward.tokens, captured)  # no two alike, which spreads the experts

    def _report(self, rule: str, is_used: bool, refusal: Refusal | None) -> None:
        tokens = self._forward.tokens, self._forward.tokens
        if is_used:
            self._compiler.report.remarks.append(Remark(rule, "fused", None, None, tokens=tokens))
        elif refusal:
            if refusal.kind == "failed":
                logger.warning("Rule %s is off, because %s", rule, refusal.reason)
            self._compiler.report.remarks.append(Remark.miss(rule, refusal, tokens=tokens))


def _repeat(replay: Callable[[], object] | None, calls: int) -> None:
    assert replay
    for _ in range(calls):
        replay()


def may_race(compiler: Compiler) -> bool:
    return compiler.options.self_check in (SelfCheck.RUN, SelfCheck.TIME) and compiler.device.has_stopwatch


def can_tune(compiler: Compiler, forwards: Sequence[Forward]) -> bool:
    """Only a device that has timed a schedule may use it."""
    has_rules = not compiler.rules.isdisjoint(RULES)
    return may_race(compiler) and has_rules and all(each.is_one_graph for each in forwards)
