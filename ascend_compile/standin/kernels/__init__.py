"""The kernels that the simulated NPU computes.

An aclnn kernel's parameters are in the order in which op-plugin passes them.
"""

from ascend_compile.standin.kernels import (
    attention,
    collectives,
    elementwise,
    experts,
    fused,
    indexing,
    matmuls,
)

__all__ = ["attention", "collectives", "elementwise", "experts", "fused", "indexing", "matmuls"]
