"""A model of an NPU's time. It gives only estimates: docs/estimate.md has the method and the error.

`step.estimate_step` is the entry point. It takes a `trace` of one step. For each launch, such as a matmul of
8 tokens, `work` counts the bytes and the arithmetic, and `chips` turns them into microseconds by a curve for
that kind of kernel. `machine` has launches on different streams share the cores and the memory. A step's time
is the longest path through the streams and the CPU, with a range from each curve's error.
"""
