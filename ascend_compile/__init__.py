"""A torch.compile backend and graph-capture layer for vLLM on Ascend NPUs.

The product is used through ``torch.compile(backend="ascend")``, ``vllm serve`` and the ``ascend-compile``
command. `ascend_compile.extend` is the API for extensions. Every other module is private, and may change in
any release.
"""

__all__: list[str] = []
