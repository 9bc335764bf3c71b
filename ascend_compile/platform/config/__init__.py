"""What the user asked for, and what becomes of it, before any graph exists.

`user_settings` keeps the request, before vLLM and vllm-ascend fill in their defaults. `effective` turns it
into rules: `fuse_norm_quant=false` takes `norm_quant` out of the level's. `capture_sizes` fits the sizes to
the ranks and the budget. Each change keeps its reason, for the log and the report.
"""
