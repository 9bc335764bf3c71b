"""The host platform: vLLM's own GPU worker and model runner, on the CPU.

`platform.HostPlatform` is the entry point. The runner takes the CPU for a GPU: when it opens
`torch.cuda.graph`, `integration` records a host graph, and when it launches a Triton kernel, `runner_kernels`
runs torch code. The other modules bring attention, experts, LoRA and collectives.
"""
