"""Our ops: one for each concept, whatever its spelling and whichever device runs it."""

from ascend_compile.ops.activations import geglu, scale_add, swiglu
from ascend_compile.ops.base import Args, Layout, Op, Results
from ascend_compile.ops.matmuls import (
    all_gather_matmul,
    linear,
    matmul_all_reduce,
    matmul_reduce_scatter,
    packed_linear,
)
from ascend_compile.ops.norms import add_layer_norm, add_rms_norm, add_rms_norm_cast, layer_norm, rms_norm
from ascend_compile.ops.quantisation import norm_quant, quantise, swiglu_quant
from ascend_compile.ops.rotary import qk_norm_rope, rope, rope_lookup

__all__ = [
    "Args",
    "Layout",
    "Op",
    "Results",
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_cast",
    "all_gather_matmul",
    "geglu",
    "layer_norm",
    "linear",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "norm_quant",
    "packed_linear",
    "qk_norm_rope",
    "quantise",
    "rms_norm",
    "rope",
    "rope_lookup",
    "scale_add",
    "swiglu",
    "swiglu_quant",
]
