"""What a rehearsal needs of Ascend: the capture's branches, and a view of the calls that order launches."""

import functools
from typing import Any

from ascend_compile.frontends.capture.following.follower import Crossing, fence
from ascend_compile.platform.patching import patch
from ascend_compile.platform.vllm_types import Method


@patch(
    "torch_npu.npu.graphs:_npu_isCurrentStreamCapturing",
    "vLLM and vllm-ascend ask this, under two names, to choose the code that a capture runs.",
)
def as_if_capturing(original: Method) -> Method:
    return lambda: True


@patch(
    "vllm_ascend.compilation.updatable_graph:UpdatableGraph.register_task",
    "A task group must hold attention alone, and keeps its arguments' addresses.",
)
def fenced_task(original: Method) -> Method:
    def register_task(graph: object, operation: Method, kwargs: dict[str, object], provider: object) -> None:
        with fence("a task group", Crossing.OP, kwargs, is_sealed=True):
            original(graph, operation, kwargs, provider)

    return register_task


@patch(
    "vllm_ascend.compilation.updatable_graph:UpdatableGraph.get_capture_resource",
    "A rehearsal asks for attention's workspace in every layer, which is a fence. A capture asks once.",
)
def fenced_resource(original: Method) -> Method:
    def get_capture_resource(*args: object, **kwargs: object) -> object:
        with fence("a workspace", Crossing.ADDRESS, is_sealed=True):
            pass  # the question itself must reach the follower, which gives its tensors their memory
        return original(*args, **kwargs)

    return get_capture_resource


@patch(
    "torch.distributed:Work.wait", "Work that is meant to overlap a collective must be launched before this."
)
def fenced_wait(original: Method) -> Method:
    def wait(*args: object, **kwargs: object) -> object:
        with fence("Work.wait", Crossing.WAIT, is_sealed=True):
            return original(*args, **kwargs)

    return wait


def _fenced(original: Method) -> Method:
    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> Any:
        with fence(original.__name__, Crossing.STREAM):
            return original(*args, **kwargs)

    return call


_ORDERING = (
    "npu.Event.record",
    "npu.Event.wait",
    "npu.ExternalEvent.record",
    "npu.ExternalEvent.wait",
    "npu.ExternalEvent.reset",
    "npu.graph_task_group_begin",
    "npu.graph_task_group_end",
    "_C._npu_set_stream_res_limit",
    "_C._npu_reset_stream_res_limit",
)
PATCHES = (
    fenced_task,
    fenced_resource,
    fenced_wait,
    *(patch(f"torch_npu:{name}", "No launch may move across this call.")(_fenced) for name in _ORDERING),
)
