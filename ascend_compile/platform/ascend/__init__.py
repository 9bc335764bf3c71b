"""Our side of the seam with vllm-ascend. Its worker, attention and FULL graphs all stay its own.

`hooks` has its platform name our compiler and worker, and `integration` gives each worker the device.
When a model launches a Triton kernel or waits for an event, torch's dispatcher sees nothing, so
`kernel_libraries` and `fences` tell the capture. `collectives` says where a matmul may be fused with one.
"""
