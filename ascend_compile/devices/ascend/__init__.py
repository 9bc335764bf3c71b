"""Ascend NPUs: torch_npu's and vllm-ascend's kernels, and aclgraph."""
