"""Captured graphs, and what keeps a replay true. Nothing here depends on a front end or a device.

A device gives a `graph.GraphPool`, whose `capture` is the entry point. Take a graph that reads `norm.weight`:

1. During the capture, `observer` counts each launch, and notes the memory that the graph uses.
2. `holders` finds that memory among the model's attributes, and `inputs` freezes its address and layout.
3. After `norm.weight.data = other`, the guard names that attribute, and the graph is captured again.

`size_planner` chooses which batch sizes get a graph.
"""
