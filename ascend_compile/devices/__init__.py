"""The devices that we compile for. Each names its kernels and their limits, and provides graphs."""

from collections.abc import Collection

import torch

from ascend_compile.devices.base import Device
from ascend_compile.ops.kernel import Kernel


def for_tensors(device: torch.device, extra_kernels: Collection[Kernel] = ()) -> Device | None:
    """Gives our device for tensors on `device`. It imports only that one, since each import is costly."""
    if device.type == "npu":
        from ascend_compile.devices.ascend.device import AscendDevice

        return AscendDevice.detect(device, extra_kernels=extra_kernels)
    if device.type == "cpu":
        from ascend_compile.devices.host.device import HostDevice

        return HostDevice(extra_kernels=extra_kernels)
    return None
