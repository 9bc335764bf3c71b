"""`executor=torchair`: hands the fused graph to torchair, which builds and runs a GE graph from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule


class TorchairError(RuntimeError):
    pass


def run_with_torchair(module: GraphModule) -> Callable[..., Any]:
    try:
        from torch_npu.dynamo import torchair

        backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
    except ImportError as error:
        raise TorchairError(f"executor=torchair needs torchair, which failed to import: {error}") from error
    # torchair is itself a Dynamo backend, and needs Dynamo's own fake inputs and guards.
    compiled = torch.compile(module, backend=backend, fullgraph=True)

    def run(*args: Any) -> Any:
        try:
            return torch._dynamo.eval_frame.innermost_fn(compiled)(*args)
        except Exception as error:
            cause = str(error).strip().splitlines()
            raise TorchairError(f"torchair failed on the fused graph; executor=aclgraph does not use it: {' '.join(cause[:2])}") from error

    return run
