"""The devices that we compile for. Each names its kernels and their limits, and provides graphs."""

from collections.abc import Collection

import torch

from ascend_compile.devices.base import Device
from ascend_compile.ops.kernel import Kernel


def for_tensors(device: torch.device, extra_kernels: Collection[Kernel] = ()) -> Device | None:
    """Importing a device has costs (torch_npu, a C build), so only the one in use is imported."""
    if device.type == "npu":
        from ascend_compile.devices.ascend.device import AscendDevice

        return AscendDevice.detect(device, extra_kernels=extra_kernels)
    if device.type == "cpu":
        from ascend_compile.devices.host.device import HostDevice

        return HostDevice(extra_kernels=extra_kernels)
    return None
