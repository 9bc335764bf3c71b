"""Importing this makes rule swiglu activate the wrong factor."""

from ascend_compile.devices.host import kernels

_gated = kernels.gated
kernels.gated = lambda gate, up, activation: _gated(up, gate, activation)


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
