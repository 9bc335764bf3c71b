"""What the compiler knows about a node, beyond its target, its arguments and its fake value."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from ascend_compile.report import FusionMark


@dataclass(frozen=True)
class Rewritten:
    """How a call of one of our ops came to be."""

    rule: str
    original: Graph
    """The nodes that it replaced. They go back if the device has no kernel, and the self-check runs them."""
    includes: Sequence[str]
    """The rules whose results it took in."""
    covers: Sequence[str]
    """The names of the traced nodes that it stands for."""


@dataclass(frozen=True)
class Facts:
    """A node's facts. They are frozen, because copies of a node share them."""

    source: str | None = None
    """The model's line that the node comes from, as `file.py:12`."""
    layer: str | None = None
    """The item of a module list that the node is in, such as `layers.3`."""
    inside: str | None = None
    """In a rehearsed capture, the opaque op that the node was found in, such as `vllm::mla_forward`."""
    is_view: bool = False
    """Whether its result shared memory with an input when traced. Unless it writes, it launches nothing."""
    is_read_only: bool = False
    """Whether it is an input that is known to share no memory with anything that the graph writes."""
    storage: int | None = None
    """For an input, a number that it shares with each other input that was seen in its storage."""
    stands_for_no_weight: bool = False
    """Whether it is an input of ones, which a norm without a weight passes to a kernel that needs one."""
    is_data: bool = False
    """Whether it stands for a tensor's `.data`."""
    rewritten: Rewritten | None = None
    """Set on a call of one of our ops."""
    fusion: FusionMark | None = None
    """Set on the nodes of a kernel."""
    kernel: str | None = None
    """In a preview, the kernel that a call of one of our ops stands for."""


def facts(node: Node) -> Facts:
    return node.meta.get("ascend_compile") or Facts()


def note(node: Node, **changes: Any) -> None:
    node.meta["ascend_compile"] = dataclasses.replace(facts(node), **changes)


def note_origin(node: Node, replaced: Node, **changes: object) -> None:
    """A node inherits the place in the model of the node that it replaces."""
    note(
        node,
        source=facts(replaced).source,
        layer=facts(replaced).layer,
        inside=facts(replaced).inside,
        **changes,
    )
