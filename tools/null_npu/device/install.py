"""Puts every stand-in in place."""

from tools.null_npu.device import abi, events, fla_npu, hccl, kernels, launch, memory, settings, triton_ascend
from tools.null_npu.device.packages import PartialPackage, add_package

__all__ = ["events", "hccl", "install", "kernels"]  # importing the others registers their handlers


def install() -> None:
    abi.connect(launch.receive)
    triton_ascend.install()
    fla_npu.install()
    add_package("acl")
    add_package("acl.rt", PartialPackage).memcpy = _memcpy


def _memcpy(to: int, most: int, source: int, count: int, kind: int) -> int:
    settings.log("aclrtMemcpy")
    if settings.computes():
        memory.aclrtMemcpy(to, most, source, count)
    return 0
