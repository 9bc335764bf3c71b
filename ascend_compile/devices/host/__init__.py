"""The host device: a few C kernels, and graphs that follow aclgraph's rules, on any Linux machine.

It proves the compiler with real weights, and is not meant to grow. `device.HostDevice` is the entry point.
For `rms_norm`, `lowerings` picks a torch op of `kernels`, which has `native` launch the C code that `build`
compiled from `csrc/`. Inside a capture, `graph` records that launch instead, on memory from `memory`.
"""
