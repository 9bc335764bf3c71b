"""Everything that imports vLLM. `plugin.py` has the entry points, and docs/architecture.md the layout."""
