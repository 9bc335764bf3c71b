"""Runs a kernel against the nodes that it replaces, on generated inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ascend_compile.devices.base import Device
from ascend_compile.ops import Args, Results
from ascend_compile.ops.kernel import Kernel


class DeviceFault(RuntimeError):
    """A kernel left the device unusable."""


@dataclass(frozen=True)
class Verdict:
    error: float | None
    """As a share of the op's tolerance; None if the kernel did not run."""
    failure: str | None


@torch.no_grad()
def try_kernel(
    device: Device,
    rule: str,
    kernel: Kernel,
    layouts: Args,
    original: Callable[[Args], Results],
    repeats: Mapping[str, str] | None = None,
) -> Verdict:
    """`repeats` names each argument for which the model passes the same tensor as for another."""
    args = kernel.op.generate(layouts, device.torch_device)
    args = {name: args[(repeats or {}).get(name, name)] for name in args}
    want = original(args)
    try:
        results = kernel.run(**args)
        got = [
            None if b is None or a is None else a.reshape(b.shape) for a, b in zip(results, want, strict=True)
        ]
        device.synchronize()
    except Exception as error:
        _require_working(device, rule, kernel)
        cause = str(error).strip().partition("\n")[0] or repr(error)
        return Verdict(None, f"{kernel.name} failed its self-check: {cause}")
    share = kernel.op.error(args, got, want)
    if share <= 1:
        return Verdict(share, None)
    return Verdict(
        share, f"{kernel.name} failed its self-check: its error is {share:.3g} times the tolerance"
    )


def _require_working(device: Device, rule: str, kernel: Kernel) -> None:
    try:
        torch.ones(1, device=device.torch_device).add_(1)
        device.synchronize()
    except RuntimeError as fault:
        raise DeviceFault(
            f"{kernel.name} faulted the device in its self-check. Start again without it: "
            f"-cc.inductor_compile_config.ascend_compile.disable={rule} in vLLM, "
            f'or options={{"disable": ["{rule}"]}} in torch.compile'
        ) from fault
