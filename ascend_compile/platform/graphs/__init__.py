"""Captures vLLM's FULL, PIECEWISE and breakable graphs, and keeps each replay safe."""
