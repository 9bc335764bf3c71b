"""Graphs as data: tracing, sizes and storage.

`trace` gives an ATen graph whose nodes have fake values, and `nodes` and `facts` read them. For `x.add(y)`,
`nodes.arguments` gives `self`, `other` and `alpha`. A `fragment` keeps a few nodes apart, and `codec`
stores a graph as JSON.

Between `trace` and `sizes.bind`, a graph holds symbolic sizes directly in its nodes' arguments, so that
rewrites never have to keep size computations in order.
"""
