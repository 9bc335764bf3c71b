"""What a front end hands to the compiler: a way to get an ATen graph, and what is known about it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from ascend_compile.report import Report


class Untraceable(Exception):
    """The graph has to run as Dynamo gave it to us. The message says why."""


class Unidentifiable(Exception):
    """The graph depends on something that a digest cannot cover."""


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """One graph to compile, and what its caller knows about it. Inputs go by their positions."""

    weights: Collection[int] = ()
    """The parameters."""
    attributes: Collection[int] = ()
    """Other tensors that modules hold. They count as weights only where they are quantisation scales."""
    tokens: tuple[int, int] | None = None
    """The range of every symbolic size, where the caller knows it."""
    exact_results: bool = False
    """Whether the results must keep eager's strides. vLLM's pieces feed ops that take any."""
    captured: bool = False
    """Whether it only ever runs in a captured graph, where a launch costs the CPU nothing."""
    indices_are_valid: bool = False
    """Whether the caller keeps token ids, positions and slots within their tables, as an engine does."""
    body_of: Callable[[Any], Callable[..., Any] | None] = lambda target: None
    """For an op that is several launches, gives the torch code that makes them."""

    @abstractmethod
    def traced(self, report: Report) -> AbstractContextManager["TracedGraph"]:
        """The graph's fake values are good only inside the `with` block."""

    @abstractmethod
    def sources(self) -> dict[str, str]:
        """Files that show the job, for a crash folder."""


class StandaloneJob(Job):
    """A job whose graph can be told from others, and can also run as it is."""

    @abstractmethod
    def key(self) -> str:
        """Equal keys mean equal compilations. Raises Unidentifiable."""

    @abstractmethod
    def admit(self) -> None:
        """Raises Untraceable if the graph must run as it is, which may depend on more than its key."""

    @abstractmethod
    def original(self) -> GraphModule: ...


@dataclass(frozen=True)
class TracedGraph:
    """An ATen graph whose nodes have fake values and `Facts`. The pipeline rewrites it in place."""

    module: GraphModule
    info: Job
    input_names: Sequence[str]
    frames: Collection[tuple[str, int]]
    """The paths and lines of the model's code that it comes from, for the dump."""
