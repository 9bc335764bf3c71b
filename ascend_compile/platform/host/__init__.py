"""The host platform: vLLM's own GPU worker and model runner, on the CPU."""
