"""Importing this has the worker call a kernel of `fla_npu` that the stand-in does not have."""

from fla_npu.ops.ascendc import no_such_kernel

no_such_kernel()


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
