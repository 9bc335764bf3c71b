"""Runs a kernel against the nodes that it replaces, on generated inputs, for results and for speed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ascend_compile.devices.base import Device
from ascend_compile.ops import Args, Results
from ascend_compile.ops.kernel import Kernel

Agree = Callable[[str | None], str | None]
"""Takes this rank's finding, and gives the first finding of any rank. All ranks must call it together."""
T = TypeVar("T")
_ROUNDS = 3
RESTART = ". Start again"
"""Parts a fault's cause from its advice."""


def alone(finding: str | None) -> str | None:
    return finding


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

    @torch.no_grad()
    def compare(self, layouts: Args, original: Callable[[Args], Results], loud: bool = False) -> Verdict:
        """Raises StepFailed if the original cannot run. `loud` inputs are large enough to meet a clamp."""
        want = self._run(original, layouts, loud)
        try:
            results = self._run(lambda args: self.kernel.run(**args), layouts, loud)
            share = self._step(lambda: self._error(layouts, results, want))
        except StepFailed as cause:
            return Verdict(None, f"{self.kernel.name} failed its self-check: {cause}")
        failure = f"{self.kernel.name} failed its self-check: its error is {share:.3g} times the tolerance"
        return Verdict(share, self.agree(None if share <= 1 else failure))

    @torch.no_grad()
    def time(
        self, layouts: Args, contenders: Sequence[Callable[[Args], Callable[[], object]]], calls: int
    ) -> list[float]:
        """Each contender's microseconds for one call, in a replayed graph of `calls` of them."""
        args = self._step(lambda: self._arguments(layouts))
        bound = self._step(lambda: [contender(args) for contender in contenders])
        stopwatches = self._step(lambda: [self.device.stopwatch(call, calls) for call in bound])
        rounds = [self._step(lambda: [replay() for replay in stopwatches]) for _ in range(_ROUNDS)]
        return [min(times) for times in zip(*rounds, strict=True)]

    def _arguments(self, layouts: Args, loud: bool = False) -> Args:
        args = self.kernel.op.generate(layouts, self.device.torch_device, loud=loud)
        if "weight" in args:
            args["weight"] = self.device.like_the_model(args["weight"])
        return {name: args[self.repeats.get(name, name)] for name in args}

    def _run(self, function: Callable[[Args], Results], layouts: Args, loud: bool) -> Results:
        # Fresh inputs, since some kernels write over theirs. The results leave the device, because vLLM
        # sizes its KV cache by the peak of this very forward pass.
        args = self._step(lambda: self._arguments(layouts, loud))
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
        return None, str(error).strip().partition("\n")[0] or repr(error)
