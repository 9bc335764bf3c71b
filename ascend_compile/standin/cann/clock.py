"""The device's clock, which is the time model of `ascend-compile estimate`, and the trace that it reads."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from ascend_compile.standin import settings
from ascend_compile.timing.chips import CHIPS, launch_us
from ascend_compile.timing.work import LaunchedTensor, work_of


@dataclass(frozen=True)
class Call:
    """What is known of a launch without running it."""

    kernel: str
    operands: Sequence[tuple[int, LaunchedTensor]] = ()
    """Each with its address."""
    ranks: int = 1
    moved: int = 0
    """Its bytes, where it has no tensors to tell them."""

    def microseconds(self, really_moved: int | None) -> float:
        work = work_of(self.kernel, [operand for _, operand in self.operands], ranks=self.ranks)
        work = dataclasses.replace(work, nbytes=really_moved or self.moved or work.nbytes)
        # A chip that the model does not know keeps an A2's time.
        return launch_us(work, CHIPS.get(settings.chip(), CHIPS["A2"])) * settings.slowdown(self.kernel)

    def trace(self, is_replayed: bool) -> None:
        """One line of JSON for each launch that runs. A capture runs nothing, and a replay runs it all."""
        if path := settings.trace_path():
            operands = [[address, x.sizes, x.itemsize, x.is_table] for address, x in self.operands]
            with path.open("a") as file:
                print(json.dumps([self.kernel, operands, self.ranks, is_replayed]), file=file)
