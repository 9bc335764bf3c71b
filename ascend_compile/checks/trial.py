"""Runs a kernel against the nodes that it replaces, on generated inputs, for results and for speed."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ascend_compile.checks.guards import Guarded
from ascend_compile.checks.race import Round, race
from ascend_compile.devices.base import Device, Laps
from ascend_compile.graph_capture.errors import gist
from ascend_compile.ops import Args, Results
from ascend_compile.ops.kernel import Kernel

logger = logging.getLogger(__name__)

Agree = Callable[[str | None], str | None]
"""Takes this rank's finding, and gives the first finding of any rank. All ranks must call it together."""
T = TypeVar("T")
_MOST_GUARDED = 1 << 22
RESTART = ". Start again"
"""Parts a fault's cause from its advice."""


def alone(finding: str | None) -> str | None:
    return finding


def gathered(agree: Agree, finding: str | None) -> list[str]:
    """Every rank's finding, in the same order on all. Equal ones count once."""
    found: list[str] = []
    while told := agree(None if finding in found else finding):
        found.append(told)
    return found


class DeviceFault(RuntimeError):
    """A kernel left the device unusable."""


class StepFailed(Exception):
    """A step of a trial failed on some rank, and the device still works."""


@dataclass(frozen=True)
class Verdict:
    """What one comparison of a kernel with its original found."""

    error: float | None
    """As a share of the op's tolerance; None if the kernel did not run."""
    failure: str | None


@dataclass(frozen=True)
class Trial:
    """Tries one kernel. Ranks take each step together, so all get the same verdict and none waits alone."""

    device: Device
    rule: str
    kernel: Kernel
    repeats: Mapping[str, str] = field(default_factory=dict)
    """Names each argument for which the model passes the same tensor as for another."""
    agree: Agree = alone
    written: Collection[str] = ()
    """The arguments that the kernel may write to."""

    @torch.no_grad()
    def compare(
        self, layouts: Args, original: Callable[[Args], Results], scale: float = 1, seed: int = 0
    ) -> Verdict:
        """Raises StepFailed if the original cannot run. `scale` is the size of the activations."""
        guards: dict[str, Guarded] = {}
        # The kernel goes first, or a row that it fails to write might hold the original's result.
        try:
            arguments = functools.partial(self._arguments, layouts, scale, seed)
            results = self._run(lambda args: self.kernel.run(**args), lambda: arguments(guards), layouts)
            self._step(lambda: self._require_no_stray_write(guards))
        except StepFailed as cause:
            self._run(original, arguments, layouts)  # which may show that no such batch can run
            return Verdict(None, f"{self.kernel.name} failed its self-check: {cause}")
        guards.clear()
        want = self._run(original, arguments, layouts)
        try:
            share = self._step(lambda: self._error(layouts, results, want))
        except StepFailed as cause:
            return Verdict(None, f"{self.kernel.name} failed its self-check: {cause}")
        failure = f"{self.kernel.name} failed its self-check: its error is {share:.3g} times the tolerance"
        return Verdict(share, self.agree(None if share <= 1 else failure))

    @torch.no_grad()
    def race(
        self,
        layouts: Args,
        contenders: Sequence[Callable[[Args], Callable[[], object]]],
        calls: int,
        bar: float,
    ) -> list[Round]:
        """The kernel against the original, in replayed graphs."""
        args = self._step(lambda: self._arguments(layouts))
        bound = self._step(lambda: [contender(args) for contender in contenders])

        def capture(count: int) -> Laps:
            laps = self._step(lambda: self.device.stopwatch(bound, count))
            return lambda order: self._step(lambda: laps(order))

        return race(capture, calls, bar, lambda mine: bool(self.agree("yes" if mine else None)))

    def _arguments(
        self, layouts: Args, scale: float = 1, seed: int = 0, guards: dict[str, Guarded] | None = None
    ) -> Args:
        args, device = (
            self.kernel.op.generate(layouts, torch.device("cpu"), seed, scale),
            self.device.torch_device,
        )
        for name, value in args.items():
            if not isinstance(value, torch.Tensor):
                continue
            is_matrix = name == "weight" and value.ndim > 1  # it may be in a format that has no views
            if guards is None or is_matrix or not 0 < value.numel() <= _MOST_GUARDED:
                memory = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device)
                args[name] = memory.as_strided(value.shape, value.stride())
                args[name] = self.device.like_the_model(args[name]) if is_matrix else args[name]
            else:
                guards[name] = Guarded.of(value, device)
                args[name] = guards[name].tensor
        return {name: args[self.repeats.get(name, name)] for name in args}

    def _require_no_stray_write(self, guards: Mapping[str, Guarded]) -> None:
        for name, guard in guards.items():
            if not (guard.has_its_guards() if name in self.written else guard.is_unchanged()):
                raise RuntimeError(f"it writes to memory that is not its own, at its argument {name}")

    def _run(
        self, function: Callable[[Args], Results], arguments: Callable[[], Args], layouts: Args
    ) -> Results:
        # The results leave the device, because vLLM sizes its KV cache by the peak of this very forward pass.
        args = self._step(arguments)
        results = self._step(lambda: function(args), launches_collective="group" in layouts)
        return self._step(lambda: [None if result is None else result.cpu() for result in results])

    def _error(self, layouts: Args, results: Results, want: Results) -> float:
        pairs = zip(results, want, strict=True)
        got = [None if a is None or b is None else a.reshape(b.shape) for a, b in pairs]
        return self.kernel.op.error(layouts, got, want)

    def _step(self, action: Callable[[], T], launches_collective: bool = False) -> T:
        result, cause = _attempt(action)
        # A launch does not wait, so the ranks can still talk. The next wait would never end.
        if (
            launches_collective
            and (failed := self.agree(cause))
            and self.agree(None if cause else "launched")
        ):
            raise self._fault(f"was launched on some ranks and failed on another ({failed})")
        if cause := self.agree(cause or _attempt(self.device.synchronize)[1]):
            if self.agree(_attempt(self._use_the_device)[1]):
                raise self._fault(f"faulted the device ({cause})")
            raise StepFailed(cause)
        return result

    def _use_the_device(self) -> None:
        torch.ones(1, device=self.device.torch_device).add_(1)
        self.device.synchronize()

    def _fault(self, what: str) -> DeviceFault:
        return DeviceFault(
            f"{self.kernel.name} {what} in its self-check{RESTART}: the cache remembers to leave it out. "
            "Without a cache, pass "
            f"-cc.inductor_compile_config.ascend_compile.disable={self.rule} in vLLM, "
            f'or options={{"disable": ["{self.rule}"]}} in torch.compile'
        )


def _attempt(action: Callable[[], object]) -> tuple[Any, str | None]:
    try:
        return action(), None
    except Exception as error:
        logger.warning("A step of a kernel's self-check failed:", exc_info=True)
        return None, gist(error)
