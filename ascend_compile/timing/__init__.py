"""A model of an NPU's time. It gives only estimates: docs/estimate.md has the method and the error.

`step.estimate_step` is the entry point. For each launch, such as a matmul of 8 tokens, `work` counts the
bytes and the arithmetic, and `chips` turns them into microseconds by a curve for that kind of kernel.
A step's time is the sum, with a range from each curve's error.
"""
