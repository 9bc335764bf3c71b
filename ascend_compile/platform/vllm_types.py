"""vLLM's types, for annotations. They are not imported at run time, since a plugin loads before vLLM has."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import CompilationConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.forward_context import ForwardContext
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor as BatchDescriptor
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager as GraphManager
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as ModelRunner
    from vllm.v1.worker.gpu_worker import Worker
else:
    BatchDescriptor = BlockTables = CompilationConfig = EngineArgs = ForwardContext = GraphManager = Any
    ModelRunner = SchedulerOutput = VllmConfig = Worker = Any
