"""vLLM's types in full, for the commands, which use more of them than serving declares."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.gpu_worker import Worker
else:
    EngineArgs = VllmConfig = Worker = Any
