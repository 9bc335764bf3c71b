"""What a rule is: a function that walks back from one root node and proposes a rewrite.

It returns None where the graph is simply something else, and raises Declined where it nearly matched.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import Node
from torch.fx.node import map_arg

from ascend_compile.fx.fragment import Fragment
from ascend_compile.fx.nodes import first_input, is_item, is_launch, op_name, results, val
from ascend_compile.ops import Args, Op
from ascend_compile.ops.kernel import Site, Target
from ascend_compile.passes.matching import Through, is_row_view, skip_views
from ascend_compile.passes.pricing import missed_us
from ascend_compile.report import Refusal, Remark
from ascend_compile.vendor import table

OPT_IN = 4
"""The level of a rule that only the option `enable` turns on."""
OUT_OF_PLACE = "Make that write out of place, or move it out from between the pattern's ops."
Gate = Callable[[str, str | None, Fragment | None], bool]
"""Asked before each rewrite, with its rule, source line and nodes. `verify` bisects by refusing some."""


def open_gate(rule: str, source: str | None, original: Fragment | None) -> bool:
    return True


@dataclass(frozen=True)
class Context:
    """What a rule may ask about the compilation that it is part of."""

    target: Target
    weights: Collection[Node] = ()
    """The inputs whose arithmetic can be hoisted, or which can be packed."""
    tokens: tuple[int, int] | None = None
    launches: Callable[[Node], int] = is_launch
    gate: Gate = open_gate
    exact_results: bool = False
    """Whether the graph's results must keep the strides that they have in eager."""
    chip: str = ""

    def miss(self, rule: str, refusal: Refusal, source: str | None, nodes: Sequence[Node] | None) -> Remark:
        """It costs what one kernel in place of `nodes` would save, if the whole pattern was found."""
        if nodes is None:
            return Remark.miss(rule, refusal, source)
        launches = max(sum(map(self.launches, nodes)) - 1, 0)
        us = missed_us(nodes, self.launches, self.chip, self.tokens)
        return Remark.miss(rule, refusal, source, cost=launches, cost_us=us)

    def is_weight(self, node: object) -> bool:
        return isinstance(node, Node) and skip_views(node) in self.weights

    def site(self, args: Args) -> Site:
        return Site(self.tokens, {name for name, value in args.items() if self.is_weight(value)})


@dataclass(frozen=True)
class Rewrite:
    """Replace `results` with those of one call of `op`. The driver decides whether that is safe."""

    op: Op
    args: Args
    results: Sequence[Node | None]
    is_contiguous: bool = False
    """Whether the results become contiguous. The rule must have found that no reader minds."""


@dataclass(frozen=True)
class Rule:
    """A named match function, and the ops that it starts from."""

    name: str
    level: int
    kind: Literal["lift", "fuse"]
    roots: Collection[str | Op]
    match: Callable[[Node, Context], Rewrite | None]
    after: str | None = None
    """The rule that it follows directly. Where two rules want the same node, the earlier one takes it."""


def rewrite(op: Op, results: Sequence[Node | None], /, **args: object) -> Rewrite:
    return Rewrite(op, op.bind(**args), results)


def as_our_op(call: Node) -> Rewrite | None:
    """The rewrite of a vendor's op, as its record gives it."""
    known, outputs = table.OPS[op_name(call)], results(call)
    if not (known.op and (args := known.arguments(call))):
        return None
    return Rewrite(known.op, args, [None if at is None else outputs[at] for at in known.results])


def lift(name: str, *roots: str) -> Callable[[Any], Rule]:
    """Declares a rule that recognises a spelling of our op, starting from torch ops such as `aten::add`."""
    return lambda match: Rule(name, 1, "lift", roots, match)


def fuse(name: str, *roots: str | Op, level: int, after: str | None = None) -> Callable[[Any], Rule]:
    """Declares a rule that makes a larger op. It fires only if the device has a kernel for the result."""
    return lambda match: Rule(name, level, "fuse", roots, match, after)


def producer(node: object, *ops: Op, through: Through = is_row_view) -> Node | None:
    """The call of one of `ops` whose first result `node` is."""
    node = skip_views(node, through)
    if is_item(node) and node.args[1] == 0 and first_input(node).target in ops:
        return first_input(node)
    return None


def fake_arguments(args: Args) -> Args:
    return dict(map_arg(args, val))
