"""`executor=torchair`: hands the fused graph to torchair. By itself, torchair builds and runs a GE graph."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode

from ascend_compile.backend.program import Program
from ascend_compile.ops.kernel import Kernel


class TorchairError(RuntimeError):
    """torchair is missing, or could not compile or run a graph."""


def run_with_torchair(
    program: Program, fakes: Sequence[Any], backend: Callable[..., Any] | None = None
) -> Callable[..., object]:
    """What takes the place of `program.run`. `fakes` are Dynamo's inputs. The default backend is GE's."""
    if not backend:
        with _blamed("could not be imported"):
            from torch_npu.dynamo import torchair

            backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
    if mode := detect_fake_mode():  # a graph from vLLM's cache brings fake tensors of another mode
        fakes = [mode.from_tensor(x) if getattr(x, "fake_mode", mode) is not mode else x for x in fakes]
    with _blamed("failed to compile the fused graph"):
        compiled = backend(copy.deepcopy(program.compilation.module), list(fakes))

    def run(*args: object) -> object:
        with _blamed("failed to run the fused graph"):
            return compiled(*args)

    return run


def ge_can_run(kernel: Kernel) -> bool:
    """GE needs a converter for each op, which torchair keeps on the op itself."""
    namespace, _, name = kernel.name.partition("::")
    if not name or not hasattr(getattr(torch.ops, namespace), name):
        return False
    with _blamed("could not be imported"):
        from torch_npu.dynamo import torchair  # noqa: F401

        importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom")
    return hasattr(getattr(getattr(torch.ops, namespace), name).default, "_ge_converter")


@contextlib.contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TorchairError(
            f"torchair {what}; executor=aclgraph does not need it. The cause: {error!r}"
        ) from error
