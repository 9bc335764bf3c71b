"""The Python packages that launch kernels without torch_npu: triton-ascend and `fla_npu`.

Each has an `install`. When vllm-ascend launches a Triton kernel, `triton_ascend` queues it on the current
stream, and on the simulated NPU the `interpreter` runs its source. `modules` makes the empty packages.
"""
