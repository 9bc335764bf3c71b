"""FULL graphs under vLLM's first model runner, where vllm-ascend keeps them in a wrapper round the model."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from ascend_compile.graph_capture.inputs import FrozenInputs
from ascend_compile.platform.graphs.full import moved_in_mid_step, observed_capture
from ascend_compile.platform.graphs.inputs import named_arguments
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.session import GraphSize, session_of
from ascend_compile.platform.vllm_types import GraphWrapper, Method, ModelRunner

observed_npu_capture = patch("torch:npu.graph", "The wrapper names this function.")(observed_capture.replace)


def reset_metadata_events(runner: ModelRunner) -> None:
    """Follows the FULL captures of a model whose attention metadata is built on a stream of its own.

    A capture sets the event that says so, and only records the wait and the reset. Left set, that event would
    let a replay run ahead of its metadata.
    """
    if executor := getattr(runner, "device_metadata_executor", None):
        torch.accelerator.synchronize()
        for event in executor._external_stage_ready.values():
            event.record(executor.stream)
            event.wait(executor.stream)  # with a recent CANN, it is the wait that clears an event
            event.reset(executor.stream)
        torch.accelerator.synchronize()


@patch(
    "vllm_ascend.compilation.acl_graph:ACLGraphWrapper.__call__",
    "The first model runner names this class for FULL graphs.",
)
def checked_call(original: Method) -> Method:
    def call(wrapper: GraphWrapper, *args: object, **kwargs: object) -> Any:
        context, session = get_forward_context(), session_of(wrapper.vllm_config)
        batch = context.batch_descriptor
        if not context.cudagraph_runtime_mode == wrapper.runtime_mode == CUDAGraphMode.FULL:
            return original(wrapper, *args, **kwargs)
        # A drafter is also handed each step's metadata, whose tensors its attention follows by itself.
        is_target = wrapper is session.target()
        names, values = named_arguments(args, kwargs, tensors_only=True) if is_target else ([], [])
        if batch not in wrapper.concrete_aclgraph_entries:
            with applied([observed_npu_capture], session):
                output = original(wrapper, *args, **kwargs)
            entry = wrapper.concrete_aclgraph_entries[batch]
            size = GraphSize("FULL", batch, "target" if is_target else "drafter")
            session.wrapped[size] = entry.aclgraph.ascend_compile.observer
            entry.ascend_compile_inputs = names, FrozenInputs(names, values)
            return output
        then, inputs = wrapper.concrete_aclgraph_entries[batch].ascend_compile_inputs
        changes = inputs.changes(values) if names == then else [f"its inputs were {then}, and are {names}"]
        if changes:
            raise moved_in_mid_step(batch, changes)
        return original(wrapper, *args, **kwargs)

    return call
