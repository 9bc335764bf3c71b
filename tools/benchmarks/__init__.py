"""Measurements that are too slow or too noisy for the tests. Run each module under `tools/run host`."""
