"""The kernels that the simulated NPU computes.

Each is a plain torch function, under a declaration of its C parameters in the order in which op-plugin passes
them. For `aclnnSwiGlu`, `cann/launch` decodes the call by that declaration, and copies the result into place.
"""

from ascend_compile.standin.kernels import (
    attention,
    collectives,
    compressed_attention,
    elementwise,
    experts,
    fused,
    indexing,
    legacy,
    matmuls,
    residuals,
    sparse_attention,
)

__all__ = [
    "attention",
    "collectives",
    "compressed_attention",
    "elementwise",
    "experts",
    "fused",
    "indexing",
    "legacy",
    "matmuls",
    "residuals",
    "sparse_attention",
]
