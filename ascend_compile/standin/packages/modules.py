"""Makes the Python packages that come with CANN, and that vllm-ascend imports."""

import importlib.machinery
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import torch

from ascend_compile.standin import settings
from ascend_compile.standin.cann.abi import objects
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.cann.kernel import Parameter, as_tensors
from ascend_compile.standin.cann.launch import tasks_of
from ascend_compile.standin.cann.streams import Stream, start


class PartialPackage(ModuleType):
    """Any name can be imported from it. One that has no stand-in fails when it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"the null NPU has no stand-in for {self.__name__}.{name}")

        return refuse


def add_package(name: str, kind: type[ModuleType] = ModuleType) -> Any:
    package = sys.modules[name] = kind(name)
    package.__path__, package.__spec__ = [], importlib.machinery.ModuleSpec(name, None, is_package=True)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)
    return package


def launch(name: str, reference: Callable[..., Any], tables: Collection[str], **given: Any) -> None:
    """One launch from such a package. It follows the strides of its `tables`, and reads a few rows."""
    frozen = {key: Descriptor.of(x) if isinstance(x, torch.Tensor) else x for key, x in given.items()}

    def compute() -> None:
        reference(**{key: as_tensors(value) for key, value in frozen.items()})

    words = frozenset({"strided", "table"})
    arguments = [
        (Parameter(key, words=words if key in tables else frozenset()), x) for key, x in frozen.items()
    ]
    start(current_stream(), tasks_of(name, arguments, compute if settings.computes() else None))


def current_stream() -> Stream | None:
    return objects.get(torch.get_device_module("npu").current_stream().npu_stream)
