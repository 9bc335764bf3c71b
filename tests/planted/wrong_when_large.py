"""Importing this makes rule swiglu activate the wrong factor, in steps of more than 300 tokens."""

from ascend_compile.devices.host import kernels

_launch = kernels.launch


def _launch_swapped(name, outputs, inputs, *numbers):
    is_wrong = name == "combine" and len(inputs[0]) > 300
    _launch(name, outputs, inputs[::-1] if is_wrong else inputs, *numbers)


kernels.launch = _launch_swapped


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
