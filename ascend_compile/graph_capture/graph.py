"""Captured graphs, as every device provides them.

All follow aclgraph's rules. Capture records work without doing it, addresses and Python scalars freeze, and
the graphs of one pool share their scratch memory, so a result is good only until the next replay.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from ascend_compile.graph_capture.errors import CaptureError, model_line
from ascend_compile.graph_capture.observer import CaptureObserver


def _cannot_interrupt(call: Callable[[], object]) -> object:
    raise CaptureError(f"{model_line()} breaks a graph that must stay whole")


@dataclass(frozen=True)
class DeviceGraph:
    """A captured graph, and what its capture was seen to do."""

    replay: Callable[[], None]
    observer: CaptureObserver
    interrupt: Callable[[Callable[[], object]], object] = _cannot_interrupt
    """During capture: makes a call now, outside the graph, and again at this point of every replay."""


class GraphPool(ABC):
    """Captures graphs that share their scratch memory."""

    @abstractmethod
    def capture(self, check: bool = False) -> AbstractContextManager[DeviceGraph]:
        """Record what runs inside. After a failure the pool and the process are still usable."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether anyone's capture is open, so that work launched now is recorded and not done."""

    @abstractmethod
    def weak_ref(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same memory, without keeping later captures from using it."""

    @abstractmethod
    def size(self) -> int:
        """The bytes that the pool's graphs need together."""
