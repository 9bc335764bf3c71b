"""Measurements that are too slow or too noisy for the tests. docs/figures.md has their results."""
