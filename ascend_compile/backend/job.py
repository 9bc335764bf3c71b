"""What a front end hands to the compiler: a way to get an ATen graph, and what is known about it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch.fx import Graph, GraphModule

from ascend_compile.backend.compilation import Compilation
from ascend_compile.ops.kernel import Declined
from ascend_compile.report import Report


class Untraceable(Declined):
    """The graph has to run as its front end got it."""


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
    is_plain: bool = False
    """Whether no rule may touch it, because its fused form was found to be wrong."""
    indices_are_valid: bool = False
    """Whether the caller keeps token ids, positions and slots within their tables, as an engine does."""
    body_of: Callable[[object], Callable[..., object] | None] = lambda target: None
    """For an op that is several launches, gives the torch code that makes them."""
    extra_pass: Callable[[Graph], None] | None = None
    """The user's own, which runs last."""

    @abstractmethod
    def traced(self, report: Report) -> AbstractContextManager["TracedGraph"]:
        """The graph's fake values are good only inside the `with` block."""

    @abstractmethod
    def sources(self) -> dict[str, str]:
        """Files that show the job, for a crash folder."""

    @property
    @abstractmethod
    def key(self) -> str:
        """Equal keys mean equal compilations. Raises Unidentifiable."""

    def admit(self) -> None:  # noqa: B027
        """Raises Untraceable if the graph must run as it is, which may depend on more than its key."""

    def original(self) -> GraphModule | None:
        """The graph that can run in place of a compilation, if there is one."""
        return None

    def described(self, compilation: Compilation, chip: str) -> Compilation:
        """Adds what only the front end can say of it, while its nodes still have their facts."""
        return compilation


@dataclass(frozen=True)
class TracedGraph:
    """An ATen graph whose nodes have fake values and `Facts`. The pipeline rewrites it in place."""

    module: GraphModule
    info: Job
    input_names: Sequence[str]
    frames: Collection[tuple[str, int]]
    """The paths and lines of the model's code that it comes from, for the dump."""
