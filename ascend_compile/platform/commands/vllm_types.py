"""vLLM's types in full, for the commands, which use more of them than serving declares."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.gpu_worker import Worker
else:
    EngineArgs = VllmConfig = Worker = Any

GraphName = tuple[str, int, int, int]
"""A mode, its tokens, its LoRA adapters, and a decode graph's tokens for each request, or else 0."""
RewriteSite = tuple[str, str | None]
"""A rule and a source line, which together stand for one rewrite in every layer."""
