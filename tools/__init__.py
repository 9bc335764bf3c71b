"""What developers run and users do not: set-up, the null NPU, and benchmarks."""
