"""Ascend NPUs: torch_npu's and vllm-ascend's kernels, and aclgraph.

`device.AscendDevice.detect` is the entry point. It takes the kernels that `vendor/` declares, and
on a chip with Triton a `generator`. So `npu_gelu_mul` is declined for a row of 2,048 columns,
and `npu_geglu` is used. `graph` captures and times aclgraphs, and `launches` counts as CANN does.
"""
