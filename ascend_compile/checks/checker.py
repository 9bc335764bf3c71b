"""A kernel stays only if it matches the nodes that it replaces. `speeds` then says where it is faster."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch.fx import Interpreter, Node

from ascend_compile.cache import Cache, digest
from ascend_compile.checks.cases import KernelCheck
from ascend_compile.checks.generated import GeneratedTrial
from ascend_compile.checks.race import Round
from ascend_compile.checks.speeds import Raced, Speeds, bands_of, bar
from ascend_compile.checks.trial import RESTART, Agree, DeviceFault, StepFailed, Trial, alone
from ascend_compile.devices.base import Device
from ascend_compile.fx import codec
from ascend_compile.fx.nodes import placeholders
from ascend_compile.ops import Args, Results
from ascend_compile.report import Refusal

logger = logging.getLogger(__name__)

RUN_DOCTOR = "Run `ascend-compile doctor`, and check that torch_npu matches your CANN."
_NOT_TIMED = (
    "If the device ran out of memory, lower --max-num-batched-tokens. Otherwise run `ascend-compile doctor`."
)
_SCALES = 8, 2**-10
"""Values large enough to meet a clamp, and values so small that a norm's epsilon counts."""
_SMALL_BATCH, _CALLS_AT_A_SMALL_BATCH, _CALLS_AT_A_LARGE_BATCH = 64, 2, 1
"""A race starts with so many calls in a graph, and takes more until its laps are long enough."""


class Checker:
    """Tries each kernel once at each batch. What a binary has passed is stored, so a restart is quicker."""

    def __init__(
        self, device: Device, cache: Cache | None, agree: Agree, rejected: dict[str, Refusal], speeds: Speeds
    ) -> None:
        """It adds to `rejected` the kernels that may not be used, and why.

        Only a kernel that holds a collective is tried in step with the other ranks, through `agree`.
        """
        self._device, self._cache, self._agree = device, cache, agree
        self.rejected, self._speeds = rejected, speeds
        self._passed: dict[str, set[int | None]] = {}
        """By each check's identity, the batches at which it was right."""
        self._raced: set[tuple[str, object]] = set()
        self.binaries: dict[str, list[str]] = {}
        """By the same, a digest of each generated kernel's machine code."""

    def untried(self, checks: Sequence[KernelCheck]) -> list[KernelCheck]:
        return [each for each in checks if not {*each.batches()} <= self._passed.get(each.identity, set())]

    def check(
        self,
        check: KernelCheck,
        factors: Mapping[str, object],
        captured: Collection[int],
        compares: bool = True,
    ) -> None:
        """Tries one kernel, unless it has a verdict. `factors` is whatever else can change that verdict."""
        if check.kernel in self.rejected:
            return
        agree = self._agree if check.is_collective else alone
        attempt, fault_key = _Attempt(self._device, check, agree), digest([check.kernel, factors])
        failure = _failed(agree(self._cache.load_fault(fault_key) if self._cache else None))
        try:
            # Dynamo may have left its tracing context active, in which ops would not really run.
            with torch._guards.tracing(None), torch._subclasses.fake_tensor.unset_fake_temporarily():
                failure = failure or self._why_wrong(attempt, factors, captured, compares)
                failure = failure or self._race(attempt, factors)
        except DeviceFault as fault:  # this process is lost, but a restart need not be
            if self._cache:
                self._cache.store_fault(fault_key, str(fault).partition(RESTART)[0])
            raise
        if failure:
            logger.warning("Rule %s is off wherever it needs this kernel: %s", check.rule, failure.reason)
            self.rejected[check.kernel] = failure

    def _why_wrong(
        self, attempt: "_Attempt", factors: Mapping[str, object], captured: Collection[int], compares: bool
    ) -> Refusal | None:
        check, (first, *others) = attempt.check, attempt.check.batches(captured)
        passed = self._passed.setdefault(check.identity, set())
        if not compares or {first, *others} <= passed:
            passed.update([first, *others])
            return None
        self._device.synchronize()  # a fault of an earlier launch is not this kernel's
        try:
            for tokens in () if passed else check.batches_of_each_binary():
                if failure := attempt.compare(tokens):
                    return _failed(failure)
            self.binaries.setdefault(check.identity, attempt.binaries())
            key = digest([check.identity, self.binaries[check.identity], factors, first, others])
            if not attempt.agree(None if self._cache and self._cache.has_passed(key) else "not stored"):
                passed.update([first, *others])
                return None
            for scale in () if passed else _SCALES:
                if failure := attempt.compare(first, scale):
                    return _failed(failure)
        except StepFailed as cause:
            return _failed(
                f"{check.kernel} has no self-check, because the nodes that it replaces failed: {cause}"
            )
        passed.update(() if passed else check.batches_of_each_binary())
        for tokens in [n for n in (first, *others) if n not in passed]:
            try:
                if failure := attempt.compare(tokens):
                    return _failed(failure)
            except StepFailed as cause:  # the model cannot run such a batch either
                logger.info("%s is not checked at %s tokens: %s", check.kernel, tokens, cause)
            passed.add(tokens)
        if self._cache:
            self._cache.store_pass(key)
        return None

    def _race(self, attempt: "_Attempt", factors: Mapping[str, object]) -> Refusal | None:
        check = attempt.check
        for tokens in check.timed_batches() if self._device.has_stopwatch else ():
            if (band := (check.identity, bands_of((tokens, tokens))[0] if tokens else None)) in self._raced:
                continue
            self._raced.add(band)
            key, limit = digest([band, self.binaries.get(check.identity), factors]), bar(bool(check.program))
            rounds = self._speeds.stored(key)
            try:
                if attempt.agree(None if rounds else "not stored") or not rounds:
                    rounds = attempt.race(tokens, limit)
            except StepFailed as cause:
                if check.program:
                    reason = f"{check.kernel} could not be timed in its self-check: {cause}"
                    return Refusal(reason, _NOT_TIMED, "failed")
                logger.warning("%s is used without having been timed%s: %s", check.kernel, _at(tokens), cause)
            else:
                self._speeds.add(Raced(key, check.rule, check.kernel, tokens, limit, rounds))
        return None


class _Attempt:
    """Runs one check's kernel and its original, at any batch."""

    def __init__(self, device: Device, check: KernelCheck, agree: Agree) -> None:
        self._device, self.check, self.agree = device, check, agree

    def binaries(self) -> list[str]:
        return sorted(self._generated.binaries) if self._generated else []

    def compare(self, tokens: int | None, scale: float = 1) -> str | None:
        def original(args: Args) -> Results:
            return self._original(tokens, *_tensors(args).values())

        trial, layouts = self._trial(tokens)
        failure = trial.compare(layouts, original, scale, seed=tokens or 0).failure
        return failure and failure + _at(tokens)

    def race(self, tokens: int | None, limit: float) -> list[Round]:
        check, (trial, layouts) = self.check, self._trial(tokens)
        graphs = check.replacement, check.original
        contenders = [functools.partial(_step_of, graph, tokens, check.weights) for graph in graphs]
        calls = _CALLS_AT_A_SMALL_BATCH if (tokens or 0) <= _SMALL_BATCH else _CALLS_AT_A_LARGE_BATCH
        return trial.race(layouts, contenders, calls, limit)

    @functools.cached_property
    def _original(self) -> Callable[..., Results]:
        return codec.decode(self.check.original)

    @functools.cached_property
    def _generated(self) -> GeneratedTrial | None:
        return GeneratedTrial(self.check) if self.check.program else None

    def _trial(self, tokens: int | None) -> tuple[Trial, Args]:
        check, written = self.check, list[str]()
        if self._generated:
            (kernel, layouts), written = self._generated.at(tokens), self._generated.caches
        else:
            kernel = next(each for each in self._device.kernels if each.name == check.kernel)
            layouts = check.layouts(tokens)
        return Trial(self._device, check.rule, kernel, check.repeats, self.agree, written), layouts


def _failed(reason: str | None) -> Refusal | None:
    return Refusal(reason, RUN_DOCTOR, "failed") if reason else None


def _step_of(
    encoded: list[object], tokens: int | None, weights: Collection[str], args: Args
) -> Callable[[], object]:
    """The graph as a step runs it: without the work on `weights` alone, which is hoisted."""
    module, tensors = codec.decode(encoded), {"": tokens, **_tensors(args)}
    inputs = dict(zip(placeholders(module.graph), tensors.items(), strict=True))
    interpreter = Interpreter(module)
    folded: dict[Node, object] = {node: value for node, (name, value) in inputs.items() if name in weights}
    interpreter.env = folded
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if node.op == "call_function" and sources and all(source in folded for source in sources):
            folded[node] = interpreter.run_node(node)
    known = {node: value for node, (_, value) in inputs.items()} | folded
    return lambda: interpreter.run(initial_env=dict(known))


def _tensors(args: Args) -> Args:
    return {name: value for name, value in args.items() if isinstance(value, torch.Tensor)}


def _at(tokens: int | None) -> str:
    return f", at a batch of {tokens}" if tokens else ""
