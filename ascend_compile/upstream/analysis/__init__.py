"""Reads a plugin beside one release of vLLM, as source, and says how each use of vLLM fares.

`uses.Reading` is the entry point. Take `from vllm.config import Foo` and then `Foo(size=1)`: `world` resolves
the name through `modules`, `values` finds that a class is called, and `signatures` whether the call fits.
The result is a `use.Use`. `replacements` judges overrides and patches. `reach` first cuts the code that, by
the plugin's own `conditions`, this release never runs.
"""
