"""Our side of the seam with vllm-ascend. Its worker, attention and FULL graphs all stay its own."""
