"""A stand-in for an Ascend device, below CANN's C interface, Triton's launcher and `fla_npu`.

As the null NPU it logs each launch. As the simulated NPU it also computes each launch on the CPU. Streams,
events, graphs and the clock are the same in both. A process has one device, so these modules hold its state.
"""
