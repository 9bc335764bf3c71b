"""The host device: a few C kernels, and graphs that follow aclgraph's rules, on any Linux machine."""
