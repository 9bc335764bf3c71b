"""`executor=torchair`: hands the fused graph to torchair, which builds and runs a GE graph from it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

from ascend_compile.backend.program import Program


class TorchairError(RuntimeError):
    """torchair is missing, or could not compile or run a graph."""


def run_with_torchair(program: Program, fakes: Sequence[object]) -> Callable[..., object]:
    """What takes the place of `program.run`. `fakes` are Dynamo's inputs."""
    with _blamed("could not be imported"):
        from torch_npu.dynamo import torchair

        backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
    with _blamed("failed to compile the fused graph"):
        compiled = backend(copy.deepcopy(program.compilation.module), list(fakes))

    def run(*args: object) -> object:
        with _blamed("failed to run the fused graph"):
            return compiled(*args)

    return run


@contextlib.contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TorchairError(
            f"torchair {what}; executor=aclgraph does not need it. The cause: {error!r}"
        ) from error
