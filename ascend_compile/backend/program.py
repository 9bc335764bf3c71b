"""What a front end gets back from the compiler."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from ascend_compile.backend.compilation import Compilation
from ascend_compile.backend.hoisted import HoistedValues
from ascend_compile.backend.job import Job
from ascend_compile.devices.packing import PackedWeights


class Program:
    """A compilation, ready to run."""

    def __init__(
        self,
        job: Job,
        compilation: Compilation,
        rules: Collection[str] = (),
        packed: PackedWeights | None = None,
        hoisted: HoistedValues | None = None,
    ) -> None:
        """`rules` are those that were on when it was compiled."""
        self.job, self.rules, self._packed, self._hoisted = job, rules, packed, hoisted
        self.is_withdrawn = False
        """Set once the ranks have given up something that it uses. No further graph may then reuse it."""
        self.use(compilation)

    def use(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.run: Callable[..., Any] = compilation.module.forward

    def from_weights(self, args: Sequence[Any]) -> list[Tensor]:
        """What `run` takes after `args`."""
        compilation, packed, hoisted = self.compilation, self._packed, self._hoisted
        return [
            *([packed.get(args[i]) for i in compilation.packed] if packed else ()),
            *([hoisted.get(args[how.source], how) for how in compilation.hoisted] if hoisted else ()),
        ]

    def __call__(self, *args: object) -> Any:
        return self.run(*args, *self.from_weights(args))
