"""The devices that we compile for: `ascend/`, which is the product, and `host/`, which runs on any CPU.

A `base.Device` lists its kernels, and provides graphs. `for_tensors` finds the one for a torch device.

Asked to `select` a kernel for `swiglu` on an A2, a device tries the limits of each that it has for that op.
It gives the first that fits, or raises `Declined` with the limit, which becomes the remark.
"""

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
