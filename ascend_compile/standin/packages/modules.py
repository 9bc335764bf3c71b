"""Makes the Python packages that come with CANN, and that vllm-ascend imports."""

import sys
from types import ModuleType
from typing import Any

import torch

from ascend_compile.standin.cann.abi import objects
from ascend_compile.standin.cann.streams import Stream


class PartialPackage(ModuleType):
    """Any name can be imported from it. One that has no stand-in fails when it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def launch(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"the null NPU has no stand-in for {self.__name__}.{name}")

        return launch


def add_package(name: str, kind: type[ModuleType] = ModuleType) -> Any:
    package = sys.modules[name] = kind(name)
    package.__path__ = []
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)
    return package


def current_stream() -> Stream | None:
    return objects.get(torch.get_device_module("npu").current_stream().npu_stream)
