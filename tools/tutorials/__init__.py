"""Runs `estimate` on the `vllm serve` lines of vllm-ascend's tutorials. `lines` reads them from a page."""
