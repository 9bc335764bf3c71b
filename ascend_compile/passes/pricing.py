"""Estimates the time that a missed fusion adds to a decode step on an NPU."""

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ascend_compile.fx.nodes import op_name, val
from ascend_compile.fx.sizes import evaluate
from ascend_compile.timing.chips import CHIPS, launch_us
from ascend_compile.timing.work import LaunchedTensor, Work, work_of

_TOKENS = 8


def missed_us(
    nodes: Iterable[Node], launches: Callable[[Node], int], chip: str, tokens: tuple[int, int] | None
) -> float | None:
    """One kernel in place of these nodes is taken to cost what the slowest of them does."""
    if chip not in CHIPS:
        return None
    times = []
    for node in nodes:
        if count := launches(node):
            work = _work(node, tokens)
            # The other launches inside an opaque op are mostly copies of its tensors.
            inner = Work("elementwise", work.nbytes / count)
            times += [launch_us(each, CHIPS[chip]) for each in (work, *[inner] * (count - 1))]
    return round(sum(times) - max(times, default=0), 1)


def own_us(node: Node, chip: str, tokens: tuple[int, int] | None) -> float | None:
    """What one launch costs, all of which a fusion with a neighbour would save."""
    return round(launch_us(_work(node, tokens), CHIPS[chip]), 1) if chip in CHIPS else None


def _work(node: Node, tokens: tuple[int, int] | None) -> Work:
    """At a batch of 8 tokens, or the nearest that the graph was compiled for."""
    batch = tokens and min(max(_TOKENS, tokens[0]), tokens[1])

    def operands(value: object, may_be_tables: bool) -> list[LaunchedTensor]:
        # Beside tensors that grow with the batch, a matrix that does not is a weight or a table.
        return [
            LaunchedTensor(
                [evaluate(size, batch) for size in leaf.shape],
                leaf.dtype.itemsize,
                may_be_tables and leaf.ndim > 1 and all(isinstance(size, int) for size in leaf.shape),
            )
            for leaf in tree_leaves(value)
            if isinstance(leaf, Tensor)
        ]

    inputs = operands([val(source) for source in node.all_input_nodes], may_be_tables=True)
    return work_of(op_name(node) or str(node.target), inputs + operands(val(node), may_be_tables=False))
