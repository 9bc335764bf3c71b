"""From torch code to an ATen graph.

Tracing stops before the dispatcher and does not functionalise. So `linear`, `reshape` and `contiguous` stay
whole and still decide at run time whether to copy, which matters on Ascend: real results there are
contiguous where fake tensors predict other strides.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from ascend_compile.fx.facts import note
from ascend_compile.fx.nodes import val


@contextlib.contextmanager
def fake_scope(shape_env: ShapeEnv) -> Iterator[FakeTensorMode]:
    """A scope where sizes add no guards, and the mode that makes its fake tensors."""
    with (
        torch._guards.tracing(None),
        torch.inference_mode(False),
        torch.no_grad(),
        shape_env.suppress_guards(),
        shape_env.ignore_fresh_unbacked_symbols(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Raw SymInt value")  # on purpose, until `sizes.bind`
        mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
        mode.allow_scalar_outputs = True  # Dynamo passes a float that changes as a tensor
        yield mode


def trace_function(function: Callable[..., object], inputs: Sequence[object]) -> GraphModule:
    """Trace plain torch code over fake values from a `fake_scope`."""
    modes = [value.fake_mode for value in inputs if isinstance(value, FakeTensor)]
    with modes[0] if modes else FakeTensorMode(allow_non_fake_inputs=True):
        traced = make_fx(lambda *args: function(*args), pre_dispatch=True)(*inputs)
    for node in traced.graph.nodes:
        if node.op == "call_function":
            note(node, is_view=bool(_storages([node]) & _storages(node.all_input_nodes)))
    return traced


def _storages(nodes: Sequence[Node]) -> set[int]:
    values = tree_leaves([val(node) for node in nodes])
    return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}
