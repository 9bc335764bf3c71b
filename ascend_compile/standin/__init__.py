"""A stand-in for an Ascend device, below CANN's C interface, Triton's launcher and `fla_npu`.

As the null NPU it logs each launch. As the simulated NPU it also computes each launch on the CPU. Only a
command's child process loads it, and a process has one device, so these modules hold that device's state.

`environment.stand_in` is the entry point. When `estimate` runs at a desk:

1. `desk` installs vllm-ascend in the user's cache, unless this Python has it.
2. `build` makes libraries with CANN's names, and the child finds them first.
3. `site/` has the child call `install`, which connects those libraries to `cann/` and adds `packages/`.
4. torch_npu calls `aclnnRmsNorm`. `cann/launch` logs it, and runs its reference in `kernels/`.

The log, in the folder NULL_NPU_LOG, has a word for each launch as it is issued, so it holds captures and no
replay. The trace, in the file NULL_NPU_TRACE, has each launch as it runs. NULL_NPU_DEVICES sets the number of
devices, and NULL_NPU_SOC the chip. Of aclop, ATB and libraries' own binaries, only the NZ cast, paged
attention, one matmul and four LoRA kernels are computed. The callers of the last two kinds ignore a launch's
status, so there the next wait fails.
"""
