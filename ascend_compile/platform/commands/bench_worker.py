"""What `bench` measures inside a worker. None of it needs our compiler, so baselines get the same."""

import contextlib
import os
import platform
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ascend_compile.devices.arithmetic import computes
from ascend_compile.devices.host.build import library
from ascend_compile.devices.host.native import Batch, encode
from ascend_compile.files import Json
from ascend_compile.platform import compat
from ascend_compile.platform.commands.vllm_types import Worker
from ascend_compile.platform.patching import applied, patch
from ascend_compile.platform.vllm_types import Method


@dataclass
class Stopwatch:
    """Collects the times of calls."""

    wait: Callable[[], None] = lambda: None
    clock: Callable[[], float] = time.perf_counter
    laps: list[float] = field(default_factory=list)


def timed(stopwatch: Stopwatch, original: Method) -> Method:
    def call(*args: object, **kwargs: object) -> Any:
        stopwatch.wait()
        start = stopwatch.clock()
        result = original(*args, **kwargs)
        stopwatch.wait()
        stopwatch.laps.append(stopwatch.clock() - start)
        return result

    return call


_UNTIMED = "vLLM does not time this call apart from the rest, and `bench` does."
TIMED_COMPILER = (
    patch("vllm.compilation.backends:CompilerManager.compile", _UNTIMED)(timed),
    patch("vllm.compilation.backends:VllmBackend.configure_post_pass", _UNTIMED)(timed),
)
_TIMED_MODEL = (
    patch(":cudagraph_manager.run_fullgraph", _UNTIMED)(timed),
    patch(":model.compute_logits", _UNTIMED)(timed),
)


def start_timing_the_model(worker: Worker) -> bool:
    """Starts to time FULL replays and the LM head, or gives False if there are no FULL graphs."""
    runner = worker.model_runner
    if not (compat.has_graph_managers(runner) and getattr(runner.cudagraph_manager, "graphs", None)):
        return False
    worker.ascend_compile_timing = stack, stopwatch = contextlib.ExitStack(), Stopwatch(_waiter(worker))
    stack.enter_context(applied(_TIMED_MODEL, stopwatch, to=runner))
    return True


def stop_timing_the_model(worker: Worker) -> list[float]:
    stack, stopwatch = worker.ascend_compile_timing
    stack.close()
    return list(stopwatch.laps)


@torch.inference_mode()
def seconds_to_read_the_weights(worker: Worker) -> float:
    weights, stopwatch = weights_of_one_token(worker.get_model()), Stopwatch(_waiter(worker))
    if worker.device.type == "cpu" and library():  # torch's sum is slower than our matmul
        read: Callable[[], object] = Batch(
            [encode("read_through", [], [w.view(-1)], [], []) for w in weights]
        )
    else:
        read = lambda: [w.sum() for w in weights]  # noqa: E731
    for _ in range(5):
        timed(stopwatch, read)()
    return min(stopwatch.laps)


def weights_of_one_token(model: torch.nn.Module) -> list[torch.Tensor]:
    """An embedding table counts only as the LM head, and a mixture only with as many experts as it picks."""
    return list(
        {
            id(weight): weight[: module.top_k] if weight.ndim == 3 and hasattr(module, "top_k") else weight
            for name, module in model.named_modules(remove_duplicate=False)
            for weight in module.parameters(recurse=False)
            if "embed_tokens" not in name and weight.is_contiguous()
        }.values()
    )


def memory(worker: Worker) -> dict[str, int]:
    if worker.device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return {"graphs": worker.ascend_compile.session.report.memory.pool, "peak": peak}
    from vllm.platforms import current_platform

    from ascend_compile.devices.ascend.graph import AclGraphPool

    peak = torch.get_device_module(worker.device).max_memory_reserved()
    return {
        "graphs": AclGraphPool(worker.device, current_platform.get_global_graph_pool).size(),
        "peak": peak,
    }


def memory_share(worker: Worker) -> float:
    """Of the device's memory, at this engine's peak. On the host, all ranks share one."""
    if worker.device.type != "cpu":
        device = torch.get_device_module(worker.device)
        return float(device.max_memory_reserved() / device.mem_get_info()[1])
    peak, ranks = memory(worker)["peak"], worker.vllm_config.parallel_config.world_size_across_dp
    return ranks * peak / (os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def device_seconds(worker: Worker) -> float:
    """The time on the device's own clock since the last call."""
    now = torch.get_device_module(worker.device).Event(enable_timing=True)
    now.record()
    now.synchronize()
    last, worker.ascend_compile_event = getattr(worker, "ascend_compile_event", now), now
    return float(last.elapsed_time(now)) / 1000


def machine(worker: Worker) -> Json:
    if worker.device.type != "cpu":
        name = torch.get_device_module(worker.device).get_device_name()
        return {"device": "ascend", "name": name, "is_null": not computes(worker.device)}
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return {
        "device": "host",
        "name": f"{platform.machine()} with {vectors}, {threads} threads",
        "is_null": False,
    }


def _waiter(worker: Worker) -> Callable[[], None]:
    return torch.get_device_module(worker.device).synchronize
