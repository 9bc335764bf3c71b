"""Tells a device that computes from one that only accepts launches, as the null NPU does."""

import torch

from ascend_compile.options import OptionError, Options, SelfCheck

COMPUTES_NOTHING = "this device accepts launches but computes nothing, as the null NPU does"


def computes(device: torch.device) -> bool:
    """Whether an add on the device gives the sum. Its name cannot tell, since a stand-in takes a real one."""
    values = torch.arange(1.0, 17.0)
    on_device = values.to(device)
    return torch.equal(on_device.add_(on_device).cpu(), torch.arange(2.0, 33.0, 2.0))


def require_checked_results(options: Options, device: torch.device) -> None:
    if options.self_check in (SelfCheck.TRUST, SelfCheck.TIME) and computes(device):
        value = options.self_check.value
        raise OptionError(f"self_check={value} is for the null NPU only, and this device computes results")
