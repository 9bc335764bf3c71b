"""Puts every stand-in in place."""

import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from ascend_compile.standin import kernels, settings
from ascend_compile.standin.cann import abi, atb, direct, events, hccl, launch, memory
from ascend_compile.standin.packages import fla_npu, ops_transformer, triton_ascend
from ascend_compile.standin.packages.modules import PartialPackage, add_package

__all__ = [
    "atb",
    "direct",
    "events",
    "hccl",
    "install",
    "kernels",
]  # importing the others registers their handlers


class _BuiltFor(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """vllm-ascend's builds for the A2 and the A3 differ in their compiled kernels, and in this one word."""

    def __init__(self, chip: str) -> None:
        self._chip = chip

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "vllm_ascend._build_info" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__device_type__"] = self._chip


def install() -> None:
    abi.connect(launch.receive)
    triton_ascend.install()
    fla_npu.install()
    ops_transformer.install()
    if (chip := settings.chip()) in ("A2", "A3"):
        sys.meta_path.insert(0, _BuiltFor(chip))
    add_package("acl")
    add_package("acl.rt", PartialPackage).memcpy = _memcpy


def _memcpy(to: int, most: int, source: int, count: int, kind: int) -> int:
    settings.log("aclrtMemcpy")
    if settings.computes():
        memory.aclrtMemcpy(to, most, source, count)
    return 0
