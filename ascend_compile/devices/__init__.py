"""The devices that we compile for. Each names its kernels and their limits, and provides graphs."""

import torch

from ascend_compile.devices.base import Device


def for_tensors(device: torch.device) -> Device | None:
    """Importing a device has costs (torch_npu, a C build), so only the one in use is imported."""
    if device.type == "npu":
        from ascend_compile.devices.ascend.device import AscendDevice

        return AscendDevice.detect(device)
    if device.type == "cpu":
        from ascend_compile.devices.host.device import HostDevice

        return HostDevice()
    return None
