"""The host device's graphs, in the form that vLLM expects of `torch.cuda`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from vllm import envs

from ascend_compile.devices.host.device import HostDevice
from ascend_compile.graph_capture.graph import CaptureError, Graph, model_line
from ascend_compile.graph_capture.watch import Watch


class HostIntegration:
    token_multiple = 1

    def __init__(self) -> None:
        self.device = HostDevice(envs.VLLM_BATCH_INVARIANT)
        self.pool = self.device.new_pool()
        self.versions: dict[str, str] = {}

    @contextlib.contextmanager
    def capture_full(
        self, original: Any, check: bool, full_graph: "FullGraph", *args: Any, **kwargs: Any
    ) -> Iterator[Graph]:
        with self.pool.capture(check) as graph:
            yield graph
        full_graph.replay = graph.replay

    def adopt(self, wrapper: Any) -> None:
        """vLLM's own list of wrappers is the only one here."""


class FullGraph:
    replay: Callable[[], None]


def full_graph_class(original: type) -> type:
    return FullGraph


def refuse_in_capture(original: Callable[..., None]) -> Callable[..., None]:
    def synchronize(*args: Any, **kwargs: Any) -> None:
        if any(isinstance(mode, Watch) and mode.capturing for mode in _get_current_dispatch_mode_stack()):
            raise CaptureError(f"{model_line()} waits for the device, which a captured graph cannot do")

    return synchronize


def watched_stream(original: Callable[..., Any]) -> Callable[..., Any]:
    def current_stream(*args: Any, **kwargs: Any) -> Any:
        stream = original(*args, **kwargs)
        stream.synchronize = refuse_in_capture(stream.synchronize)
        return stream

    return current_stream
