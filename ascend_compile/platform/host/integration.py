"""The host device's graphs, in the form that vLLM expects of `torch.cuda`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm import envs

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.program import Program
from ascend_compile.devices.base import Device
from ascend_compile.devices.host.device import HostDevice
from ascend_compile.frontends.capture.following.follower import Crossing, fence
from ascend_compile.frontends.capture.following.pointers import makes_pointers
from ascend_compile.graph_capture.errors import CaptureError, model_line
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.graph_capture.observer import active_observer, unobserved
from ascend_compile.platform.patching import patch
from ascend_compile.platform.vllm_types import CompileRange, Method

_NO_WAITING = "vLLM's CPU stand-in does nothing, and an NPU refuses to wait during capture."
_ALWAYS_ON_THE_CPU = (
    "This code reads a CPU tensor, which host capture would mistake for a read of the device."
)


class HostIntegration:
    """The `Integration` of a worker on the host platform."""

    token_multiple = 1
    replaces = "Inductor and its passes; -cc.backend=inductor brings them back"

    def __init__(self) -> None:
        self.device: Device = HostDevice(
            envs.VLLM_BATCH_INVARIANT, owns_weights=True, extra_kernels=catalogue().kernels
        )
        self.pool = self.device.new_pool()
        self.versions: dict[str, str] = {}

    @contextlib.contextmanager
    def capture_full(
        self, original: Any, check: bool, full_graph: "FullGraph", *args: Any, **kwargs: Any
    ) -> Iterator[DeviceGraph]:
        with self.pool.capture(check) as graph:
            yield graph
        full_graph.replay = graph.replay

    def piece_scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def through_torchair(self, program: Program, inputs: Sequence[object], tokens: CompileRange) -> Method:
        return program.run

    def observe_kernel_libraries(self) -> None:
        """The host's worker has already patched Triton's interpreter."""

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def fencing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def updating(self, metadata: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def why_not_rehearse(self) -> str | None:
        return None

    def adopt(self, wrapper: Any) -> None:
        """Does nothing: vLLM's own list of wrappers is the only one here."""


class FullGraph:
    """Stands where vLLM expects a `CUDAGraph`."""

    replay: Callable[[], None]


@patch("torch.cuda:CUDAGraph", "vLLM names this class for FULL graphs.")
def full_graph_class(original: type) -> type:
    return FullGraph


@patch("torch.accelerator:synchronize", _NO_WAITING)
def refuse_in_capture(original: Callable[..., None]) -> Callable[..., None]:
    def synchronize(*args: object, **kwargs: object) -> None:
        if (observer := active_observer()) and observer.capturing:
            raise CaptureError(f"{model_line()} waits for the device, which a captured graph cannot do")

    return synchronize


@patch("vllm.forward_context:_compute_sp_num_tokens", _ALWAYS_ON_THE_CPU)
def outside_the_graph(original: Method) -> Method:
    return lambda *args, **kwargs: unobserved(lambda: original(*args, **kwargs))


@patch(
    "triton.runtime.interpreter:InterpretedFunction.run",
    "The interpreter bypasses torch, so a capture would not see the launch.",
)
def recorded_triton_launch(original: Callable[..., None]) -> Callable[..., None]:
    def run(kernel: Any, *args: object, grid: object, warmup: bool, **kwargs: object) -> None:
        # Some grid functions write to their argument, which in the interpreter holds the kernel's own.
        sizes = (lambda meta: grid(dict(meta))) if callable(grid) else grid
        launch = functools.partial(original, kernel, grid=sizes, warmup=warmup)
        with fence(kernel.__name__, Crossing.KERNEL, (args, kwargs), not makes_pointers(kernel)):
            if (observer := active_observer()) and not warmup:
                observer.launch(kernel.__name__, launch, args, kwargs)
            else:
                launch(*args, **kwargs)

    return run


@patch(
    "triton.runtime.jit:JITFunction.__call__",
    "If Triton was imported before us, as by Dynamo, its own library was defined for a GPU.",
)
def interpreted_call(original: Method) -> Method:
    from triton.runtime.interpreter import InterpretedFunction

    return lambda function, *args, **kwargs: InterpretedFunction(function.fn)(*args, **kwargs)


@patch(
    "triton.runtime.autotuner:Autotuner._bench",
    "Timing a kernel needs a GPU's driver, and means nothing in the interpreter.",
)
def no_tuning(original: Method) -> Method:
    return lambda *args, **kwargs: [0.0] * 3


@patch("torch.cuda:current_stream", _NO_WAITING)
def observed_stream(original: Method) -> Method:
    def current_stream(*args: object, **kwargs: object) -> object:
        stream = original(*args, **kwargs)
        stream.synchronize = refuse_in_capture.replace(stream.synchronize)
        return stream

    return current_stream


PATCHES = (
    full_graph_class,
    refuse_in_capture,
    observed_stream,
    patch("torch.accelerator:current_stream", _NO_WAITING)(observed_stream.replace),
    recorded_triton_launch,
    interpreted_call,
    no_tuning,
    outside_the_graph,
    patch("vllm.forward_context:DPMetadata.make", _ALWAYS_ON_THE_CPU)(outside_the_graph.replace),
)
