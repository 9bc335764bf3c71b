"""Matrix products, plain and quantised, and those that are fused with a collective."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.standin.cann.abi import require
from ascend_compile.standin.cann.descriptors import Descriptor
from ascend_compile.standin.cann.kernel import as_tensors, computes, require_dtype


@computes("Mm Matmul BatchMatMul(matrix x, matrix y, out result, unused int8 precision)")
@computes("MatmulWeightNz BatchMatMulWeightNz(matrix x, nz y, out result, unused int8 precision)")
def matmul(x: Tensor, y: Tensor) -> Tensor:
    """The cube unit adds in fp32."""
    require_dtype("x", x, torch.float16, torch.bfloat16, torch.float32)
    return x.float() @ y.float()


@computes("Addmm(bias, matrix x, matrix y, beta, alpha, out result, unused int8 precision)")
@computes("AddmmWeightNz(bias, matrix x, nz y, beta, alpha, out result, unused int8 precision)")
def _addmm(bias: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> Tensor:
    return beta * bias.float() + alpha * matmul(x, y)


@computes(
    "TransposeBatchMatMul(x, y, bias, scale, x_order, y_order, order, unused int8 precision, int32 split=1, "
    "out result)"
)
def _transpose_bmm(x: Tensor, y: Tensor, x_order: list[int], y_order: list[int], order: list[int]) -> Tensor:
    inner, width = y.permute(y_order).shape[1:]
    require(inner % 16 == width % 16 == 0, "the inner size and the result's width must be multiples of 16")
    is_too_long = max(inner, width) > 65535 or (x_order[0] != 0 and len(y) * inner > 65535)
    require(not is_too_long, "no size may be above 65535, nor a row of a transposed x")
    return matmul(x.permute(x_order), y.permute(y_order)).permute(order)


@computes(
    "QuantMatmulV5 QuantMatmulWeightNz(matrix x, matrix nz weight, x_scale, scale, y_scale, x_offset, "
    "offset, "
    "y_offset, bias, bool x_transposed, bool transposed, int group_size, out result)"
)
def quant_matmul(
    x: Tensor, weight: Tensor, x_scale: Tensor | None, scale: Tensor, bias: Tensor | None, result: Tensor
) -> Tensor:
    require_dtype("x", x, torch.int8)
    require_dtype("the weight", weight, torch.int8)
    require_dtype("the scale", scale, torch.float32, torch.bfloat16)
    require_dtype("the tokens' scale", x_scale, torch.float32)
    require(
        x_scale is None or x_scale.shape == (x.shape[-2],), "it needs one scale a token, in one dimension"
    )
    y = x.double() @ weight.double()
    if bias is not None and bias.dtype == torch.int32:  # a float bias comes after the scales
        y, bias = y + bias, None
    if result.dtype == torch.int32:  # it then leaves the scales to the next kernel
        return y
    y = y.float() * scale * (1 if x_scale is None else x_scale[:, None])
    return y if bias is None else y + bias


@computes(
    "Convolution(x, weight, bias, stride, padding, dilation, bool transposed, extra, int groups, out result, "
    "unused int8 precision)"
)
def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, extra: Any,
    groups: int,
) -> Tensor:  # fmt: skip
    bias = None if bias is None else bias.float()
    return torch.convolution(x.float(), weight.float(), bias, stride, padding, dilation, False, extra, groups)


@computes("NpuFormatCast(strided source, out to)", takes_descriptors=True)
def change_format(source: Descriptor, to: Descriptor) -> None:
    """NZ really is stored in tiles, so code that reads such memory as rows gets a wrong answer."""
    x = as_tensors(source, may_be_nz=True)
    if not to.nz_sizes:
        to.view.copy_(x)
        return
    tiles = to.tiles()
    rows, columns = tiles.shape[-4] * 16, tiles.shape[-2] * tiles.shape[-1]
    tiles.copy_(F.pad(x, (0, columns - x.shape[-1], 0, rows - x.shape[-2])).reshape(tiles.shape))
