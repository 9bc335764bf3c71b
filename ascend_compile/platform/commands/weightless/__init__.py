"""Engines that need only a model's config, for `estimate` and `dump`.

`estimate.CountedEngine` runs on the null NPU. For Qwen3-32B on four ranks, `lone_rank` has one process play
the first rank, `layer_kinds` finds that a few layers can stand for all 64, and `launch_trace` reads what a
decode step launched. Where the null NPU can run no such step, `dump.DryRun` compiles a `dump_model` of
fake tensors instead.
"""
