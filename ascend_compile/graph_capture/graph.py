"""Captured graphs, as every device provides them.

All follow aclgraph's rules. Capture records work without doing it, addresses and Python scalars freeze, and
the graphs of one pool share their scratch memory, so a result is good only until the next replay.
"""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from ascend_compile.graph_capture.watch import Watch

_NOT_THE_MODEL = (str(Path(__file__).parents[1]), "/torch/", "/torch_npu/", "/contextlib.py", "<")


class CaptureError(RuntimeError):
    """The code cannot be captured."""


class StaleGraphError(RuntimeError):
    """A replay would read memory that is no longer its input."""


def _cannot_interrupt(call: Callable[[], Any]) -> Any:
    raise CaptureError(f"{model_line()} breaks a graph that must stay whole")


@dataclass(frozen=True)
class Graph:
    replay: Callable[[], None]
    watch: "Watch"
    interrupt: Callable[[Callable[[], Any]], Any] = _cannot_interrupt
    """During capture: makes a call now, outside the graph, and again at this point of every replay."""


class GraphPool(ABC):
    @abstractmethod
    def capture(self, check: bool = False) -> AbstractContextManager[Graph]:
        """Record what runs inside. After a failure the pool and the process are still usable."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether anyone's capture is open, so that work launched now is recorded and not done."""

    @abstractmethod
    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same memory, without keeping later captures from using it."""

    @abstractmethod
    def size(self) -> int:
        """The bytes that the pool's graphs need together."""


def model_line(error: BaseException | None = None) -> str:
    """The innermost line of model code on the stack, or in `error`'s traceback."""
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    for frame in reversed(frames):
        if not any(part in frame.filename for part in _NOT_THE_MODEL):
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return "an unknown line"
