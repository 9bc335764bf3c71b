"""Importing this makes rule swiglu activate the wrong factor."""

from ascend_compile.devices.host import kernels

_combine = kernels.combine
kernels.combine = lambda a, b, *how: _combine(b, a, *how)


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
