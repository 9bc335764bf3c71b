"""From Dynamo's graph to ATen, with the model's source line on each node."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ascend_compile.backend.job import Untraceable
from ascend_compile.frontends.dynamo.admission import MODE_SWITCHES
from ascend_compile.fx import sizes
from ascend_compile.fx.facts import facts, note
from ascend_compile.fx.nodes import first_input, is_aten, layer_of, source_line
from ascend_compile.fx.trace import fake_scope, trace_function
from ascend_compile.passes import aliasing

_DATA_ATTRIBUTE = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


@contextlib.contextmanager
def fake_inputs(examples: Sequence[object]) -> Iterator[list[object]]:
    """Copies of Dynamo's fake inputs that we may use freely, in a `fake_scope`."""
    envs = [value.fake_mode.shape_env for value in examples if isinstance(value, FakeTensor)]
    with fake_scope(next(filter(None, envs), None) or ShapeEnv()) as mode:
        with mode:
            copies = [
                torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
                if isinstance(value, Tensor)
                else value
                for value in examples
            ]
        yield copies


def trace(dynamo: GraphModule, inputs: Sequence[object]) -> GraphModule:
    try:
        traced = trace_function(_Tracer(dynamo).run, inputs)
    except Exception as error:
        raise Untraceable(f"tracing to ATen failed: {str(error).strip().splitlines()[0]}") from error
    for node in list(traced.graph.nodes):
        if is_aten(node, "detach_"):  # only ever follows a literal tensor, where it does nothing
            node.replace_all_uses_with(first_input(node))
            traced.graph.erase_node(node)
        elif torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            raise Untraceable(f"{node.target} changes a tensor's shape in place")
        elif node.op == "get_attr" and isinstance(getattr(traced, node.target), FakeTensor):
            raise Untraceable("a tensor is made by a call that tracing cannot see")
    # ATen has no `.data`, and its stand-in shares the version counter that `.data` is used to avoid.
    if any(facts(node).is_data for node in aliasing.written_owners(traced.graph)):
        raise Untraceable("the graph writes through `.data`")
    sizes.inline(traced.graph)
    return traced


class _Tracer(Interpreter):
    """Runs Dynamo's graph under make_fx, and gives each ATen node its model's source line."""

    def run_node(self, node: Node) -> object:
        mode: Any = get_proxy_mode()
        last = next(iter(reversed(mode.tracer.graph.nodes)), None)
        result = super().run_node(node)
        origin = {"source": source_line(node.meta.get("stack_trace")), "layer": layer_of(node)}
        for made in reversed(mode.tracer.graph.nodes):
            if made is last:
                break
            note(made, **origin, is_data=node.target is _DATA_ATTRIBUTE)
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> object:
        if target in MODE_SWITCHES:  # `admit` has found that they change nothing for us
            return None
        if target is _DATA_ATTRIBUTE:  # make_fx would freeze its result as a constant
            target = torch.ops.aten.detach.default
        elif getattr(target, "_overloadname", None) == "maybe_inplace":
            # vLLM's permission to overwrite dead inputs, which the functional overload simply does not use.
            target = target.overloadpacket.default
        return super().call_function(target, args, kwargs)
