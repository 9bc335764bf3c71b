"""What one chip allows a generated kernel."""

import functools
import importlib.metadata
import importlib.util

import torch

from ascend_compile.codegen.program import RowProgram
from ascend_compile.codegen.triton import launch  # noqa: F401  (it registers the op)
from ascend_compile.codegen.triton.samples import samples
from ascend_compile.codegen.triton.source import Tiling
from ascend_compile.codegen.triton.tiling import source_of, tiled_source_of
from ascend_compile.ops.kernel import Kernel
from ascend_compile.vendor.limits import A2, A3, A950

# From the target descriptions of the vendor's compiler.
BUFFER_BYTES = {A2: 192 * 1024, A3: 192 * 1024, A950: 248 * 1024}


class TritonGenerator:
    """The `Generator` of an Ascend chip."""

    # On a 910B2, Triton's launcher in C takes twice as long as all of `torch.add` (triton-ascend's issue
    # 1675). We allow as much again for the Python above it.
    launcher_cost = 4

    def __init__(self, chip: str, torch_device: torch.device) -> None:
        self.buffer_bytes, self._card = BUFFER_BYTES[chip], torch_device

    @functools.cached_property
    def version(self) -> str | None:
        if not importlib.util.find_spec("triton"):
            return None
        import triton.backends

        # `triton.__version__` is upstream's number, which many builds of triton-ascend share.
        builds = (each.version for each in importlib.metadata.distributions(name="triton-ascend"))
        return next(builds, str(triton.__version__)) if "ascend" in triton.backends.backends else None

    @functools.cached_property
    def cores(self) -> int:
        from triton.runtime import driver

        properties = driver.active.utils.get_device_properties(self._card.index or 0)
        return int(properties["num_vectorcore"])

    def tiling(self, program: RowProgram) -> Tiling:
        return source_of(program, self.buffer_bytes).tiling

    def has_tiles(self, program: RowProgram, tokens: int) -> bool:
        source = tiled_source_of(program, self.buffer_bytes) if tokens >= 2 * self.cores else None
        return bool(source and tokens >= source.tiling.tokens * self.cores)

    def samples(self) -> list[Kernel]:
        return samples(self)
