"""Importing this has the worker call a kernel of `fla_npu` that the stand-in does not have, as it starts."""

from fla_npu.ops.ascendc import no_such_kernel
from vllm_ascend.worker.worker import NPUWorker

NPUWorker.determine_available_memory = no_such_kernel


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
