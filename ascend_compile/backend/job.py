"""One graph to compile, and what its caller knows about it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule


@dataclass(frozen=True)
class Job:
    dynamo: GraphModule
    inputs: Sequence[Any]
    """Dynamo's fake inputs."""
    weights: Collection[int] = ()
    """The inputs from which values may be derived ahead of time."""
    tokens: tuple[int, int] | None = None
    """The range of every symbolic size, where the caller knows it."""
    attributes: Collection[int] = ()
    """Other tensors that modules hold. They count as weights only where they are quantisation scales."""
    body_of: Callable[[Any], Callable[..., Any] | None] = lambda target: None
    """For an op that is several launches, the torch code that makes them."""
    exact_results: bool = False
    """Whether the results must keep eager's strides. vLLM's pieces feed ops that take any."""
