"""Turns a row program into a Triton-Ascend kernel.

`tiling.source_of` is the entry point. For an RMSNorm over 16,384 columns:

1. `blocks` pushes views down to the loads, which leaves blocks of heads by columns and no gather.
2. `source` prints the kernel for one tile size, and `buffer` estimates the unified buffer that it needs.
3. `tiling` takes the largest tile that fits. This row does not fit whole, so the kernel sweeps it in tiles.
4. `launch` compiles that source once, and starts one program on each vector core.

`samples` has the kernels with which `doctor` tries Triton's tool chain.
"""
