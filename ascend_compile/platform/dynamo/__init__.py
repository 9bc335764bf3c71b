"""The adapter between vLLM's torch.compile code and our compiler.

No other part of serving needs that code.
"""
