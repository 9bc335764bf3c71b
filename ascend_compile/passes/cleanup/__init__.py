"""Passes over a whole graph that remove work which changes nothing. They run before any rule.

- `noops` removes `x.clone()` where nobody could tell the copy from `x`, and views and casts like it.
- `buffers` turns `out = zeros(...); out[:] = y` into `y`.
- `dead_code` removes an op whose result nothing reads.
"""
