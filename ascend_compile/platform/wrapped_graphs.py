"""FULL graphs under vLLM's first model runner, where vllm-ascend keeps them in a wrapper round the model."""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from ascend_compile.graph_capture.graph import StaleGraphError
from ascend_compile.graph_capture.inputs import FrozenInputs
from ascend_compile.platform import patches
from ascend_compile.platform.graph_inputs import named_arguments
from ascend_compile.platform.runner import GuardedRunner
from ascend_compile.platform.session import GraphSize


def checked_call(guarded: GuardedRunner, original: Callable[..., Any]) -> Callable[..., Any]:
    frozen: dict[Any, tuple[list[str], FrozenInputs]] = {}

    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        context, session = get_forward_context(), guarded.session
        batch = context.batch_descriptor
        if not context.cudagraph_runtime_mode == wrapper.runtime_mode == CUDAGraphMode.FULL:
            return original(wrapper, *args, **kwargs)
        # A drafter is also handed each step's metadata, whose tensors its attention follows by itself.
        is_target = wrapper is guarded.runner.model
        names, values = named_arguments(args, kwargs, tensors_only=True) if is_target else ([], [])
        if batch not in wrapper.concrete_aclgraph_entries:
            with patches.applied(patches.DURING_WRAPPED_CAPTURE, session):
                output = original(wrapper, *args, **kwargs)
            size = GraphSize("FULL", batch, "target" if is_target else "drafter")
            session.wrapped[size] = wrapper.concrete_aclgraph_entries[batch].aclgraph.ascend_compile.watch
            frozen[wrapper, batch] = names, FrozenInputs(names, values)
            return output
        then, inputs = frozen[wrapper, batch]
        if (
            changes := inputs.changes(values)
            if names == then
            else [f"its inputs were {then}, and are {names}"]
        ):
            raise StaleGraphError(
                f"The FULL graph for {batch.num_tokens} tokens cannot replay: {'; '.join(changes)}"
            )
        return original(wrapper, *args, **kwargs)

    return call
