"""What a front end hands to the pipeline: an ATen graph, and what is known about it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a graph's caller knows about it. Inputs go by their positions."""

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


@dataclass(frozen=True)
class TracedGraph:
    """An ATen graph whose nodes have fake values and `Facts`. The pipeline rewrites it in place."""

    module: GraphModule
    info: Job
    input_names: Sequence[str]
    frames: Collection[tuple[str, int]]
    """The paths and lines of the model's code that it comes from, for the dump."""
