"""A kernel stays only if it matches the nodes that it replaces, and is not clearly slower."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch.fx import Interpreter, Node

from ascend_compile.cache import Cache, digest
from ascend_compile.checks.cases import Case, KernelCheck
from ascend_compile.checks.generated_cases import as_kernel
from ascend_compile.checks.trial import RESTART, Agree, DeviceFault, StepFailed, Trial, alone
from ascend_compile.devices.base import Device
from ascend_compile.fx import codec
from ascend_compile.fx.nodes import placeholders
from ascend_compile.ops import Args, Results
from ascend_compile.report import Refusal, Report, Timing

logger = logging.getLogger(__name__)

RUN_DOCTOR = "Run `ascend-compile doctor`, and check that torch_npu matches your CANN."
_NOT_TIMED = "If the device ran out of memory, lower --max-num-batched-tokens. Otherwise send us this report."
_FASTER_WITHOUT = "Nothing: the kernels that stay are faster on your device."
_CLEARLY_SLOWER = 1.2
_SMALL_BATCH = 64
_CALLS_IN_A_SMALL_GRAPH = 8
"""A small kernel takes less time than the start of a replay, so it is timed several times over."""


class Checker:
    """Tries each kernel once. The costly part of a passed check is stored, so that restarts choose alike."""

    def __init__(
        self, device: Device, report: Report, cache: Cache | None, agree: Agree, rejected: dict[str, Refusal]
    ) -> None:
        """It adds to `rejected` the kernels that may not be used, and why.

        Only a kernel that holds a collective is tried in step with the other ranks, through `agree`.
        """
        self._device, self._report, self._cache = device, report, cache
        self._agree, self.rejected = agree, rejected
        self._passed: set[str] = set()
        self._generated: dict[str, set[int]] = {}
        """The batches at which each generated kernel has passed."""

    def untried(self, checks: Sequence[KernelCheck], factors: Mapping[str, object]) -> list[KernelCheck]:
        keyed = {digest([check.to_json(), factors]): check for check in checks}
        return [check for key, check in keyed.items() if key not in self._passed]

    def check(self, check: KernelCheck, factors: Mapping[str, object]) -> None:
        """Tries one kernel, unless it has a verdict. `factors` is whatever else can change that verdict."""
        if check.kernel in self.rejected or self._has_covered(check):
            return
        if (key := digest([check.to_json(), factors])) in self._passed:
            return
        listed = (kernel for kernel in self._device.kernels if kernel.name == check.kernel)
        kernel = as_kernel(check) if check.generated else next(listed)
        agree = self._agree if check.is_collective else alone
        trial, fault_key = (
            Trial(self._device, check.rule, kernel, check.repeats, agree),
            digest([kernel.name, factors]),
        )
        failure = _failed(agree(self._cache.load_fault(fault_key) if self._cache else None))
        try:
            # Dynamo may have left its tracing context active, in which ops would not really run.
            with torch._guards.tracing(None), torch._subclasses.fake_tensor.unset_fake_temporarily():
                failure = failure or self._failure(trial, check, key)
        except DeviceFault as fault:  # this process is lost, but a restart need not be
            if self._cache:
                self._cache.store_fault(fault_key, str(fault).partition(RESTART)[0])
            raise
        if failure:
            logger.warning("Rule %s is off wherever it needs this kernel: %s", check.rule, failure.reason)
            self.rejected[check.kernel] = failure
        else:
            self._passed.add(key)
            if check.generated:
                self._generated.setdefault(check.kernel, set()).update(check.batches)

    def _has_covered(self, check: KernelCheck) -> bool:
        """A generated kernel's name fixes its shapes, so only a new extreme of batch can change its verdict.

        Under batch invariance not even that may, or some batches would have the kernel and others not.
        """
        if not (passed := self._generated.get(check.kernel)):
            return False
        return self._device.batch_invariant or all(min(passed) <= n <= max(passed) for n in check.batches)

    def _failure(self, trial: Trial, check: KernelCheck, key: str) -> Refusal | None:
        first, *others = check.cases
        try:
            for loud in False, True:
                if failure := _compare(trial, first, loud):
                    return _failed(failure)
        except StepFailed as cause:
            return _failed(
                f"{check.kernel} has no self-check, because the nodes that it replaces failed: {cause}"
            )
        timings = self._cache.load_timings(key) if self._cache else None
        if trial.agree("some rank has no verdict stored" if timings is None else None) or timings is None:
            for case in others:
                try:
                    if failure := _compare(trial, case):
                        return _failed(failure)
                except StepFailed as cause:  # the model cannot run such a batch either
                    logger.info("%s is not checked at %s tokens: %s", check.kernel, case.tokens, cause)
            try:
                timings = [timing for case in check.cases if (timing := _time(trial, check, case))]
            except StepFailed as cause:
                return Refusal(
                    f"{check.kernel} could not be timed in its self-check: {cause}", _NOT_TIMED, "failed"
                )
            if self._cache:
                self._cache.store_timings(key, timings)
        self._report.timings += timings
        allowed = 1 if check.generated else _CLEARLY_SLOWER
        slowness = trial.agree(next(filter(None, (_slowness(timing, allowed) for timing in timings)), None))
        return Refusal(slowness, _FASTER_WITHOUT, "slower") if slowness else None


def _failed(reason: str | None) -> Refusal | None:
    return Refusal(reason, RUN_DOCTOR, "failed") if reason else None


def _compare(trial: Trial, case: Case, loud: bool = False) -> str | None:
    def original(args: Args) -> Results:
        return codec.decode(case.original)(*_tensors(args).values())

    failure = trial.compare(case.layouts, original, loud).failure
    return failure and failure + _at(case.tokens)


def _time(trial: Trial, check: KernelCheck, case: Case) -> Timing | None:
    if not case.replacement:
        return None
    contenders = [
        functools.partial(_step_of, graph, check.weights) for graph in (case.replacement, case.original)
    ]
    is_small = case is check.cases[0] or (case.tokens or 0) <= _SMALL_BATCH
    try:
        times = trial.time(case.layouts, contenders, _CALLS_IN_A_SMALL_GRAPH if is_small else 1)
    except StepFailed as cause:
        if check.generated:
            raise
        logger.warning("%s is used without having been timed%s: %s", check.kernel, _at(case.tokens), cause)
        return None
    return Timing(check.rule, check.kernel, case.tokens, *times)


def _step_of(encoded: list[object], weights: Collection[str], args: Args) -> Callable[[], object]:
    """The graph as a step runs it: without the work on `weights` alone, which is hoisted."""
    module, tensors = codec.decode(encoded), _tensors(args)
    inputs = dict(zip(placeholders(module.graph), tensors.items(), strict=True))
    interpreter = Interpreter(module)
    folded: dict[Node, object] = {node: value for node, (name, value) in inputs.items() if name in weights}
    interpreter.env = folded
    for node in module.graph.nodes:
        if (
            node.op == "call_function"
            and node.all_input_nodes
            and all(n in folded for n in node.all_input_nodes)
        ):
            folded[node] = interpreter.run_node(node)
    known = {node: value for node, (_, value) in inputs.items()} | folded
    return lambda: interpreter.run(initial_env=dict(known))


def _slowness(timing: Timing, allowed: float) -> str | None:
    if timing.kernel_us <= allowed * timing.original_us:
        return None
    return (
        f"{timing.kernel} was slower in its self-check: {timing.kernel_us:.1f} us against "
        f"{timing.original_us:.1f} us for the nodes that it replaces{_at(timing.tokens)}"
    )


def _tensors(args: Args) -> Args:
    return {name: value for name, value in args.items() if isinstance(value, torch.Tensor)}


def _at(tokens: int | None) -> str:
    return f", at a batch of {tokens}" if tokens else ""
