"""Graphs as data: tracing, sizes, aliasing, liveness and storage.

`trace` gives an ATen graph whose nodes have fake values, and `nodes` and `facts` read them. To move a read of
`x` past `y.add_(1)`, a pass first asks `aliasing.Memory` whether the two may share memory. A `fragment` keeps
a few nodes apart, and `codec` stores a graph as JSON.

Between `trace` and `sizes.bind`, a graph holds symbolic sizes directly in its nodes' arguments, so that
rewrites never have to keep size computations in order.
"""
