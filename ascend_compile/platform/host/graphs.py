"""The host device's graphs, in the form that vLLM expects of `torch.cuda`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from vllm import envs

from ascend_compile.devices.base import Device
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.graph_capture.graph import CaptureError, Graph, model_line
from ascend_compile.graph_capture.watch import active_watch, unwatched


class HostIntegration:
    token_multiple = 1
    replaces = "Inductor and its passes; -cc.backend=inductor brings them back"

    def __init__(self) -> None:
        self.device: Device = HostDevice(envs.VLLM_BATCH_INVARIANT, owns_weights=True)
        self.pool = self.device.new_pool()
        self.versions: dict[str, str] = {}

    @contextlib.contextmanager
    def capture_full(
        self, original: Any, check: bool, full_graph: "FullGraph", *args: Any, **kwargs: Any
    ) -> Iterator[Graph]:
        with self.pool.capture(check) as graph:
            yield graph
        full_graph.replay = graph.replay

    def piece_scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def watch_kernel_libraries(self) -> None:
        """The host's worker has already patched Triton's interpreter."""

    def adopt(self, wrapper: Any) -> None:
        """vLLM's own list of wrappers is the only one here."""


class FullGraph:
    replay: Callable[[], None]


def full_graph_class(original: type) -> type:
    return FullGraph


def refuse_in_capture(original: Callable[..., None]) -> Callable[..., None]:
    def synchronize(*args: Any, **kwargs: Any) -> None:
        if (watch := active_watch()) and watch.capturing:
            raise CaptureError(f"{model_line()} waits for the device, which a captured graph cannot do")

    return synchronize


def outside_the_graph(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: unwatched(lambda: original(*args, **kwargs))


def recorded_triton_launch(original: Callable[..., None]) -> Callable[..., None]:
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        # Some grid functions write to their argument, which in the interpreter holds the kernel's own.
        sizes = (lambda meta: grid(dict(meta))) if callable(grid) else grid
        launch = functools.partial(original, kernel, grid=sizes, warmup=warmup)
        if (watch := active_watch()) and not warmup:
            watch.launch(kernel.__name__, launch, args, kwargs)
        else:
            launch(*args, **kwargs)

    return run


def interpreted_call(original: Callable[..., Any]) -> Callable[..., Any]:
    from triton.runtime.interpreter import InterpretedFunction

    return lambda function, *args, **kwargs: InterpretedFunction(function.fn)(*args, **kwargs)


def no_tuning(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: [0.0] * 3


def watched_stream(original: Callable[..., Any]) -> Callable[..., Any]:
    def current_stream(*args: Any, **kwargs: Any) -> Any:
        stream = original(*args, **kwargs)
        stream.synchronize = refuse_in_capture(stream.synchronize)
        return stream

    return current_stream
