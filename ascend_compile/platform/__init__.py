"""Everything that imports vLLM. `plugin.py` has the entry points, and `patches.py` every patch."""
