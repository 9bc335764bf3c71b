"""The null NPU: real torch_npu and vllm-ascend over a device that logs each launch and computes nothing."""
