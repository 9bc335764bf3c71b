"""Graphs as data: tracing, sizes, aliasing, liveness and storage.

Between `trace` and `sizes.bind`, a graph holds symbolic sizes directly in its nodes' arguments, so that
rewrites never have to keep size computations in order.
"""
