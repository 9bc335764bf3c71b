"""Every place where we replace something of vLLM's, vllm-ascend's or torch's, and why no hook would do.

A target is `module:attribute`, and a replacement is the name of a function of ours. It is given the
original, after any context that `apply` is given, and returns what takes its place.
"""

import contextlib
import operator
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Patch:
    target: str
    replacement: str
    reason: str


_PLATFORM = "vllm.platforms:current_platform.__class__"
_SEAM = "Only one out-of-tree platform may be active, and that is vllm-ascend's."
_RAW_POINTERS = "Its Triton kernel takes raw pointers, so the kernel registry cannot stand in for it."
_ALWAYS_ON_THE_HOST = "It reads a tensor that is on the host even beside a device, and here all look alike."
_NO_WAITING = "vLLM's CPU stand-in does nothing, and an NPU refuses to wait during capture."

FRONT_END = (
    Patch(
        "vllm.config.compilation:PassConfig.__post_init__",
        "request:keep_pass_switches",
        "Off CUDA, vLLM resets some switches to false before any hook, as if the user had.",
    ),
    Patch(
        "vllm.v1.metrics.loggers:PrometheusStatLogger.record",
        "metrics:count_steps",
        "A stat-logger entry point turns statistics on for everyone, even with ASCEND_COMPILE=off.",
    ),
)
ASCEND = (
    Patch(f"{_PLATFORM}.get_compile_backend", "ascend:compile_backend", _SEAM),
    Patch(f"{_PLATFORM}.get_pass_manager_cls", "ascend:pass_manager", _SEAM),
    Patch(f"{_PLATFORM}.get_static_graph_wrapper_cls", "ascend:graph_wrapper", _SEAM),
    Patch(f"{_PLATFORM}.apply_config_platform_defaults", "ascend:config_defaults", _SEAM),
    Patch(f"{_PLATFORM}.check_and_update_config", "ascend:config_update", _SEAM),
)
_BYPASSES_TORCH = "Its launches bypass torch, so a capture would not see what they read."
TRITON = Patch(
    "triton.runtime.jit:JITFunction.run", "kernel_libraries:watched_triton_launch", _BYPASSES_TORCH
)
# The same goes for each other name under which vllm-ascend has imported one of fla_npu's kernels.
FLA_NPU = Patch(
    "vllm_ascend.attention.gdn:causal_conv1d_update", "kernel_libraries:watched_fla_launch", _BYPASSES_TORCH
)
HOST = (
    Patch("torch.cuda:CUDAGraph", "host.graphs:full_graph_class", "vLLM names this class for FULL graphs."),
    Patch("torch.accelerator:synchronize", "host.graphs:refuse_in_capture", _NO_WAITING),
    Patch("torch.cuda:current_stream", "host.graphs:watched_stream", _NO_WAITING),
    Patch("torch.accelerator:current_stream", "host.graphs:watched_stream", _NO_WAITING),
    Patch(
        "triton.runtime.interpreter:InterpretedFunction.run",
        "host.graphs:recorded_triton_launch",
        "The interpreter bypasses torch, so a capture would not see the launch.",
    ),
    Patch(
        "triton.runtime.jit:JITFunction.__call__",
        "host.graphs:interpreted_call",
        "If Triton was imported before us, as by Dynamo, its own library was defined for a GPU.",
    ),
    Patch(
        "triton.runtime.autotuner:Autotuner._bench",
        "host.graphs:no_tuning",
        "Timing a kernel needs a GPU's driver, and means nothing in the interpreter.",
    ),
    Patch(
        "vllm.distributed.parallel_state:GroupCoordinator.graph_capture",
        "host.collectives:plain_graph_capture",
        "It asserts that the communicator is CUDA's or XPU's.",
    ),
    Patch(
        "vllm.forward_context:_compute_sp_num_tokens", "host.graphs:outside_the_graph", _ALWAYS_ON_THE_HOST
    ),
    Patch("vllm.forward_context:DPMetadata.make", "host.graphs:outside_the_graph", _ALWAYS_ON_THE_HOST),
    Patch(
        "vllm.v1.worker.gpu.block_table:BlockTables.apply_staged_writes",
        "host.runner_kernels:apply_staged_writes",
        _RAW_POINTERS,
    ),
)
HOST_PLAIN_STEPS = (
    Patch(
        "vllm.v1.worker.gpu.block_table:BlockTables.gather_block_tables",
        "host.runner_kernels:gather_block_tables",
        _RAW_POINTERS,
    ),
    Patch(
        "vllm.v1.worker.gpu.block_table:BlockTables.compute_slot_mappings",
        "host.runner_kernels:compute_slot_mappings",
        _RAW_POINTERS,
    ),
)
HOST_RECURRENT = (
    Patch(
        "vllm.third_party.flash_linear_attention.ops.fused_recurrent:exp",
        "host.recurrent:late_bound",
        "It is bound at import, before Triton's interpreter puts its own in place.",
    ),
)

DURING_CAPTURE = (
    Patch(
        "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture",
        "runner:watch_manager",
        "Only here is every graph manager seen, and after vllm-ascend has rebound `torch.cuda.graph`.",
    ),
)
DURING_FULL_CAPTURE = (
    Patch(
        "torch.cuda:graph",
        "runner:watched_capture",
        "FULL capture names this function, and bypasses the platform.",
    ),
)
DURING_BREAKABLE_CAPTURE = (
    Patch(
        "vllm.compilation.breakable_cudagraph:weak_ref_tensor",
        "breakable:borrow",
        "It calls a CUDA extension, and only a graph's own pool can lend its memory.",
    ),
)

WORKER = (
    Patch(
        "vllm.v1.worker.worker_base:WorkerWrapperBase.__getattr__",
        "runner:note_remote_calls",
        "Any remote call may change weights, and nothing announces one.",
    ),
)

_WRAPPER = "vllm_ascend.compilation.acl_graph:ACLGraphWrapper"
FIRST_RUNNER = (
    Patch(
        f"{_WRAPPER}.__call__", "wrapped_graphs:checked_call", "The runner names this class for FULL graphs."
    ),
)

DURING_WRAPPED_CAPTURE = (
    Patch("torch:npu.graph", "runner:watched_capture", "The wrapper names this function."),
)

# These have no module: they apply to one object, not to its class.
RUNNER = (
    Patch(
        ":initialize_kv_cache",
        "runner:plan_sizes",
        "It builds the graph manager, and fixes the sizes.",
    ),
    Patch(
        ":capture_model", "runner:capture_model", "Workers also call it on their own, after sleep and faults."
    ),
    Patch(
        ":execute_model",
        "runner:before_each_step",
        "A replay runs no code of ours that could notice new weights.",
    ),
)
MODEL = (
    Patch(
        ":load_weights", "runner:note_new_weights", "Training frameworks call it without telling the worker."
    ),
)
GRAPH_MANAGER = (Patch(":run_fullgraph", "runner:checked_full_replay", "FULL replay has no hook."),)
POOLING = (
    Patch(":pool", "runner:keep_step_statistics", "vLLM drops a pooling step's graph mode and padding."),
)
MODEL_STATE = (
    Patch(":prepare_attn", "runner:remember_batch", "A replay is not told of its batch or metadata."),
)
_UNTIMED = "vLLM does not time it apart from the rest, and `bench` does."
TIMED_COMPILER = (
    Patch("vllm.compilation.backends:CompilerManager.compile", "probes:timed", _UNTIMED),
    Patch("vllm.compilation.backends:VllmBackend.configure_post_pass", "probes:timed", _UNTIMED),
)
TIMED_MODEL = (
    Patch(":cudagraph_manager.run_fullgraph", "probes:timed", _UNTIMED),
    Patch(":model.compute_logits", "probes:timed", _UNTIMED),
)

WHILE_VERIFYING = (
    Patch(":dispatch", "switches:switched_dispatch", "No setting leaves out one graph of a running engine."),
)

WITH_CHECK = (
    Patch(":run_fullgraph", "step_check:check_full_step", "FULL replay has no hook."),
    Patch(
        ":run_pw_graph",
        "step_check:check_piecewise_step",
        "No hook sees a whole PIECEWISE step.",
    ),
)


def apply(patches: Sequence[Patch], *context: Any, to: Any = None) -> None:
    """A patch that has no context serves every engine of the process, and so is applied only once."""
    for patch in patches:
        owner, name = _locate(patch, to)
        original = getattr(owner, name)
        if context or getattr(original, "ascend_compile_patch", None) != patch:
            replacement = _replacement(patch)(*context, original)
            if not context:
                getattr(replacement, "__func__", replacement).ascend_compile_patch = patch
            setattr(owner, name, replacement)


def obstacle(patches: Sequence[Patch]) -> str | None:
    """Why they cannot all be applied."""
    for patch in patches:
        try:
            getattr(*_locate(patch, None))
            _replacement(patch)
        except (ImportError, AttributeError) as error:
            return f"it patches {patch.target}, and {error}"
    return None


@contextlib.contextmanager
def applied(patches: Sequence[Patch], *context: Any, to: Any = None) -> Iterator[None]:
    places = [_locate(patch, to) for patch in patches]
    originals = [getattr(*place) for place in places]
    try:
        apply(patches, *context, to=to)
        yield
    finally:
        for place, original in zip(places, originals, strict=True):
            setattr(*place, original)


def _replacement(patch: Patch) -> Any:
    return pkgutil.resolve_name(f"ascend_compile.platform.{patch.replacement}")


def _locate(patch: Patch, instance: Any) -> tuple[Any, str]:
    module, _, path = patch.target.partition(":")
    root = pkgutil.resolve_name(module) if module else instance
    parents, _, name = path.rpartition(".")
    return operator.attrgetter(parents)(root) if parents else root, name
