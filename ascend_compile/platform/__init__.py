"""Everything that imports vLLM. docs/architecture.md lists what we patch.

For `vllm serve MODEL -O3` on Ascend:

1. vLLM loads `plugin.attach`. If `probe` finds every name that we use, the platform names our classes.
2. `config/` turns the flags into rules and capture sizes.
3. `worker` gives each rank a `session.Session`, which holds its compiler and its report.
4. `dynamo/` compiles the pieces. `graphs/` captures, fuses at capture, and guards each step.

`ascend/` and `host/` have what differs between the two platforms.
"""
