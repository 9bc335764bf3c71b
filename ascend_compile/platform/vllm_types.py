"""What serving uses of vLLM's and vllm-ascend's objects. mypy holds us to it, and `probe` holds them to it.

`@theirs` names the class that a Protocol describes. A member whose type, or result, stands in a mark such as
`Fusion[...]` is needed by that part alone. Names that we import or `@patch` need no entry: `probe` reads them
in our source.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

import torch
from torch import Tensor, nn


class Feature(enum.Enum):
    """A part of serving that not every server needs."""

    HOST = enum.auto()
    ASCEND = enum.auto()
    FIRST_RUNNER = enum.auto()
    """The model runner of vllm-ascend 0.30 and earlier, which keeps FULL graphs in a wrapper."""
    FIRST_FUSION = enum.auto()
    FIRST_RECAPTURE = enum.auto()
    SECOND_RUNNER = enum.auto()
    DYNAMO = enum.auto()
    FUSION = enum.auto()
    CHECK = enum.auto()
    TORCHAIR = enum.auto()
    NONE = enum.auto()
    """We only set it, or we ask whether it is there first."""


T = TypeVar("T")
Host = Annotated[T, Feature.HOST]
Ascend = Annotated[T, Feature.ASCEND]
First = Annotated[T, Feature.FIRST_RUNNER]
FirstFusion = Annotated[T, Feature.FIRST_FUSION]
FirstRecapture = Annotated[T, Feature.FIRST_RECAPTURE]
Second = Annotated[T, Feature.SECOND_RUNNER]
Dynamo = Annotated[T, Feature.DYNAMO]
Fusion = Annotated[T, Feature.FUSION]
Check = Annotated[T, Feature.CHECK]
Unneeded = Annotated[T, Feature.NONE]
Method = Callable[..., Any]
_GPU = "vllm.v1.worker.gpu"


def theirs(name: str, *parts: Feature) -> Callable[[T], T]:
    """Says that the class or module `name` has a Protocol's members, wherever all of `parts` are needed."""

    def declare(protocol: Any) -> Any:
        protocol.__theirs__ = {**vars(protocol).get("__theirs__", {}), name: parts}
        return protocol

    return declare


@theirs("vllm.config.CUDAGraphMode")
class GraphMode(Protocol):
    """Which batches get which kind of graph."""

    name: Unneeded[str]

    def mixed_mode(self) -> "GraphMode": ...
    def separate_routine(self) -> bool: ...


@theirs("vllm.config.CompilationConfig")
class CompilationConfig(Protocol):
    """The `-cc` settings."""

    mode: object
    backend: str
    cache_dir: str
    compile_sizes: list[int] | None
    compile_ranges_endpoints: list[int] | None
    compilation_time: float
    encoder_compilation_time: Host[float]
    custom_ops: list[str]
    splitting_ops: list[str] | None
    inductor_compile_config: dict[str, Any]
    ir_enable_torch_wrap: bool | None
    use_inductor_graph_partition: bool
    pass_config: Any
    static_forward_context: dict[str, Any]
    cudagraph_mode: GraphMode
    cudagraph_capture_sizes: list[int] | None
    max_cudagraph_capture_size: int
    prefill_cudagraph_capture_token_sizes: Second[list[int] | None]
    decode_cudagraph_capture_request_sizes: Second[list[int] | None]
    max_prefill_cudagraph_capture_tokens: Second[int | None]
    max_decode_cudagraph_capture_requests: Second[int | None]
    ascend_compile_request: Unneeded[Any]
    ascend_compile_session: Unneeded[object]


@theirs("vllm.config.ModelConfig")
class ModelConfig(Protocol):
    """The model's settings."""

    model: str
    dtype: torch.dtype
    seed: Host[int]
    enforce_eager: bool
    quantization: str | None
    max_model_len: int
    hf_text_config: Any
    pooler_config: object | None
    is_encoder_decoder: bool
    is_hybrid: Host[bool]
    is_attention_free: Host[bool]
    is_mm_prefix_lm: Host[bool]
    supports_multimodal_inputs: Fusion[bool]

    def get_vocab_size(self) -> FirstFusion[int]: ...
    def get_hidden_size(self) -> int: ...
    def get_total_num_hidden_layers(self) -> int: ...
    def get_head_size(self) -> Host[int]: ...
    def get_num_layers(self, parallel_config: "ParallelConfig") -> Host[int]: ...
    def get_num_kv_heads(self, parallel_config: "ParallelConfig") -> Host[int]: ...
    def get_num_experts(self) -> Ascend[int]: ...
    def get_num_experts_per_tok(self) -> Unneeded[int]: ...


@theirs("vllm.config.ParallelConfig")
class ParallelConfig(Protocol):
    """How the model is spread over ranks."""

    worker_cls: str
    rank: int
    world_size: int
    world_size_across_dp: int
    local_world_size: Ascend[int]
    enable_eplb: Ascend[bool]
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    data_parallel_index: int
    prefill_context_parallel_size: int
    decode_context_parallel_size: Host[int]
    disable_custom_all_reduce: Host[bool]
    enable_expert_parallel: Ascend[bool]
    use_ubatching: Fusion[bool]


@theirs("vllm.config.SchedulerConfig")
class SchedulerConfig(Protocol):
    """The limits of a batch."""

    max_num_seqs: int
    max_num_batched_tokens: int


@theirs("vllm.config.CacheConfig", Feature.HOST)
class CacheConfig(Protocol):
    """The KV cache's settings."""

    block_size: int
    cache_dtype: str
    kv_cache_memory_bytes: int | None


@theirs("vllm.config.SpeculativeConfig", Feature.ASCEND)
class SpeculativeConfig(Protocol):
    """The drafter's settings."""

    enforce_eager: bool | None
    draft_parallel_config: ParallelConfig | None


@theirs("vllm.config.KVTransferConfig", Feature.ASCEND)
class KVTransferConfig(Protocol):
    """The KV connector's settings."""

    kv_role: str | None


@theirs("vllm.config.ObservabilityConfig")
class ObservabilityConfig(Protocol):
    """Which statistics vLLM keeps."""

    cudagraph_metrics: bool


@theirs("vllm.config.VllmConfig")
class VllmConfig(Protocol):
    """All of an engine's settings."""

    compilation_config: CompilationConfig
    model_config: ModelConfig
    parallel_config: ParallelConfig
    scheduler_config: SchedulerConfig
    cache_config: CacheConfig
    speculative_config: SpeculativeConfig | None
    kv_transfer_config: KVTransferConfig | None
    additional_config: Any
    optimization_level: int
    instance_id: str
    num_speculative_tokens: int

    def compile_debug_dump_path(self) -> Path | None: ...
    def get_decode_cudagraph_query_lens(self, decode_query_len: int) -> Second[dict[int, int]]: ...
    def _split_cudagraph_capture_sizes(
        self, legacy_sizes: bool, target_query_lens: dict[int, int]
    ) -> Second[None]: ...


@theirs("vllm.v1.metrics.loggers.PrometheusStatLogger")
class StatLogger(Protocol):
    """Keeps vLLM's own metrics."""

    vllm_config: VllmConfig
    per_engine_labelvalues: dict[int, list[object]]


@theirs("vllm.platforms.interface.Platform")
class Platform(Protocol):
    """`current_platform`, and the hooks of it that we override."""

    pass_key: Dynamo[str]
    _global_graph_pool: FirstRecapture[object]

    def apply_config_platform_defaults(self, vllm_config: VllmConfig) -> None: ...
    def check_and_update_config(self, vllm_config: VllmConfig) -> None: ...
    def get_static_graph_wrapper_cls(self) -> str: ...
    def get_compile_backend(self) -> Dynamo[str]: ...
    def get_pass_manager_cls(self) -> Dynamo[str]: ...
    def get_global_graph_pool(self) -> object: ...
    def reset_global_graph_pool(self) -> Second[None]: ...


@theirs("vllm.platforms", Feature.HOST)
class Platforms(Protocol):
    """The module that chooses a platform."""

    builtin_platform_plugins: dict[str, Callable[[], str | None]]


@theirs("vllm.distributed.parallel_state.GroupCoordinator")
class RankGroup(Protocol):
    """Some ranks that communicate."""

    world_size: int
    rank_in_group: int
    unique_name: str
    cpu_group: Any
    device_group: object


@theirs("vllm.forward_context.BatchDescriptor")
class PaddedBatch(Protocol):
    """A batch as the model's code sees it."""

    num_tokens: int
    num_active_loras: Second[FirstFusion[int]]
    uniform: Unneeded[bool]


@theirs("vllm.forward_context.ForwardContext")
class ForwardContext(Protocol):
    """What a forward knows of its step."""

    batch_descriptor: PaddedBatch
    cudagraph_runtime_mode: GraphMode
    attn_metadata: Check[object]
    slot_mapping: Check[object]
    capturing: Unneeded[bool]


@theirs(f"{_GPU}.cudagraph_utils.BatchExecutionDescriptor", Feature.SECOND_RUNNER)
class BatchDescriptor(PaddedBatch, Protocol):
    """The batch of one graph. It is a frozen dataclass."""

    cg_mode: Fusion[Check[GraphMode]]
    num_reqs: Fusion[int | None]


@theirs(f"{_GPU}.cudagraph_utils.CudaGraphManager", Feature.SECOND_RUNNER)
class GraphManager(Protocol):
    """Captures and keeps the graphs of a model, or of one phase of a drafter."""

    graphs: dict[BatchDescriptor, Any]
    pool: object
    breakable_cg_runner: Any
    _capture_descs: Fusion[dict[GraphMode, list[BatchDescriptor]]]
    _candidates: Fusion[dict[tuple[int, int], list[BatchDescriptor]]]

    def capture(self, create_forward_fn: Method) -> None: ...
    def run_fullgraph(self, desc: BatchDescriptor) -> object: ...
    def release_graphs(self) -> None: ...
    def run_pw_graph(self, model: nn.Module, model_inputs: dict[str, object]) -> Check[object]: ...
    def _warmup_for_capture(self, forward_fn: Method) -> Fusion[None]: ...


@theirs("vllm.compilation.breakable_cudagraph.BreakableCUDAGraphWrapper", Feature.SECOND_RUNNER)
class BreakableWrapper(Protocol):
    """vLLM's keeper of breakable graphs, whose place ours takes."""

    runnable: Method
    vllm_config: VllmConfig
    key_fn: Method | None


@theirs("vllm.compilation.breakable_cudagraph.BreakableCUDAGraphCapture", Feature.SECOND_RUNNER)
class BreakableCapture(Protocol):
    """What our subclass replaces of a breakable graph's capture."""

    _capturing: bool

    def _begin_segment(self) -> None: ...
    def _end_segment(self) -> None: ...


@theirs("vllm.compilation.cuda_graph.CUDAGraphOptions", Feature.DYNAMO)
class PieceOptions(Protocol):
    """What vLLM tells the wrapper of a piece."""

    weak_ref_output: bool


@theirs("vllm.compilation.counter.CompilationCounter")
class CompilationCounter(Protocol):
    """vLLM's counts of what it compiled and captured."""

    num_cudagraph_captured: int


@theirs("vllm.config.utils.Range", Feature.DYNAMO)
class CompileRange(Protocol):
    """The numbers of tokens that a piece is compiled for."""

    start: int
    end: int


@theirs("vllm.ir.op.IrOp", Feature.DYNAMO)
class IrOp(Protocol):
    """One of vLLM's own ops."""

    impls: Mapping[str, "IrOpImpl"]


@theirs("vllm.ir.op.IrOpImpl", Feature.DYNAMO)
class IrOpImpl(Protocol):
    """One way to run such an op."""

    impl_fn: Method


@theirs("vllm.model_executor.layers.layernorm.RMSNorm", Feature.DYNAMO)
class Norm(Protocol):
    """A layer that normalises."""

    has_weight: bool


@theirs("vllm.model_executor.offloader.base.BaseOffloader")
class Offloader(Protocol):
    """Copies weights in on a stream of its own."""

    def sync_prev_onload(self) -> None: ...
    def join_after_forward(self) -> None: ...


@theirs("vllm.sequence.IntermediateTensors")
class IntermediateTensors(Protocol):
    """What passes between pipeline stages."""

    tensors: dict[str, Tensor]


@theirs("vllm.model_executor.layers.attention.Attention", Feature.SECOND_RUNNER)
@theirs("vllm.model_executor.layers.attention.MLAAttention", Feature.SECOND_RUNNER)
class AttentionLayer(Protocol):
    """A layer that has a cache."""

    kv_cache: object


@theirs("vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1", Feature.SECOND_RUNNER)
class KVConnector(Protocol):
    """Loads and saves the KV cache, layer by layer."""

    _connector_metadata: Check[object]

    def has_connector_metadata(self) -> bool: ...
    def wait_for_layer_load(self, layer_name: str) -> None: ...
    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: object) -> None: ...


@theirs("vllm.v1.kv_cache_interface.KVCacheGroup", Feature.CHECK)
class KVCacheGroup(Protocol):
    """The layers that share a block table."""

    layer_names: list[str]
    kv_cache_specs: dict[str, object]


@theirs("vllm.v1.kv_cache_interface.KVCacheConfig", Feature.CHECK)
class KVCacheConfig(Protocol):
    """How the KV cache is laid out."""

    kv_cache_groups: list[KVCacheGroup]


@theirs(f"{_GPU}.buffer_utils.StagedWriteTensor", Feature.HOST)
class StagedTensor(Protocol):
    """A tensor whose writes are gathered, and made at once."""

    gpu: Tensor

    def apply_write(self) -> None: ...


@theirs(f"{_GPU}.buffer_utils.UvaBackedTensor", Feature.HOST)
class SharedTensor(Protocol):
    """A tensor that the CPU writes and the device reads."""

    def copy_to_uva(self) -> Tensor: ...


@theirs(f"{_GPU}.block_table.BlockTables", Feature.SECOND_RUNNER)
class BlockTables(Protocol):
    """Where each request's tokens lie in the KV cache."""

    slot_mappings: Host[Fusion[Check[Tensor]]]
    input_block_tables: Host[Check[list[Tensor]]]
    block_sizes: Host[Check[list[int]]]
    block_tables: Host[list[StagedTensor]]
    num_blocks: Host[SharedTensor]


@theirs(f"{_GPU}.input_batch.InputBuffers", Feature.SECOND_RUNNER)
class InputBuffers(Protocol):
    """The buffers that every graph reads its tokens from."""

    input_ids: Fusion[Tensor]
    positions: Fusion[Tensor]
    is_padding: Fusion[Check[Tensor]]


@theirs(f"{_GPU}.input_batch.InputBatch", Feature.CHECK)
class InputBatch(Protocol):
    """A step's batch, before padding."""

    num_tokens: int
    num_reqs: int


@theirs(f"{_GPU}.mm.rope.RopeState", Feature.FUSION)
class RopeState(Protocol):
    """The positions of a model that has several rows of them."""

    def get_positions(self, num_tokens: int) -> Tensor: ...


@theirs(f"{_GPU}.model_states.interface.ModelState", Feature.SECOND_RUNNER)
class ModelState(Protocol):
    """What a runner prepares for one kind of model."""

    def prepare_attn(self, input_batch: InputBatch, *args: object) -> dict[str, object]: ...
    def dummy_inputs_embeds(self, num_tokens: int) -> Fusion[Tensor | None]: ...


@theirs("vllm.v1.cudagraph_dispatcher.CudagraphDispatcher", Feature.FIRST_RUNNER)
class Dispatcher(Protocol):
    """Chooses each step's graph for the first runner."""

    keys_initialized: bool
    _bs_to_padded_graph_size: FirstFusion[list[int]]

    def _get_lora_cases(self) -> list[int]: ...


@theirs("vllm_ascend.compilation.acl_graph.ACLGraphEntry", Feature.FIRST_RUNNER)
class WrappedGraph(Protocol):
    """One FULL graph of the first runner."""

    aclgraph: Any
    ascend_compile_inputs: Unneeded[Any]


@theirs("vllm_ascend.compilation.acl_graph.ACLGraphWrapper", Feature.FIRST_RUNNER)
class GraphWrapper(Protocol):
    """Keeps the first runner's FULL graphs."""

    vllm_config: VllmConfig
    runtime_mode: GraphMode
    concrete_aclgraph_entries: dict[PaddedBatch, WrappedGraph]
    runnable: FirstFusion[Method]
    graph_pool: FirstRecapture[object]


@theirs("vllm_ascend.compilation.acl_graph.GraphParams", Feature.FIRST_FUSION)
class AttentionTasks(Protocol):
    """What latent attention notes in a capture, by the number of tokens, to update each replay."""

    events: dict[int, list[object]]
    handles: dict[int, list[object]]
    attn_params: dict[int, list[object]]
    workspaces: dict[int, object]


@theirs("vllm.v1.utils.CpuGpuBuffer", Feature.FIRST_RUNNER)
class MirroredBuffer(Protocol):
    """A buffer that the CPU fills, and copies to the device."""

    gpu: FirstFusion[Tensor]
    np: FirstRecapture[Any]

    def copy_to_gpu(self) -> FirstRecapture[Tensor]: ...


@theirs("vllm_ascend.worker.block_table.BlockTable", Feature.FIRST_RUNNER)
class GroupTable(Protocol):
    """Where one group of layers has each request's tokens."""

    block_table: FirstRecapture[MirroredBuffer]
    slot_mapping: FirstFusion[MirroredBuffer]


@theirs("vllm_ascend.worker.block_table.MultiGroupBlockTable", Feature.FIRST_RUNNER)
class GroupTables(Protocol):
    """Those of all groups."""

    block_tables: FirstFusion[FirstRecapture[list[GroupTable]]]


@theirs("vllm_ascend.worker.npu_input_batch.NPUInputBatch", Feature.FIRST_RUNNER)
class RunningRequests(Protocol):
    """The first runner's state of each request."""

    block_table: FirstFusion[FirstRecapture[GroupTables]]


@theirs("vllm_ascend.spec_decode.llm_base_proposer.AscendSpecDecodeBaseProposer", Feature.FIRST_FUSION)
class Drafter(Protocol):
    """The first runner's drafter."""

    def dummy_run(self) -> None: ...


@theirs("vllm.compilation.cuda_graph.CUDAGraphStat")
class StepStatistics(Protocol):
    """How one step ran."""

    runtime_mode: str
    num_paddings: int
    num_unpadded_tokens: int


@theirs("vllm.v1.metrics.stats.SchedulerStats")
@theirs("vllm.v1.outputs.ModelRunnerOutput")
@theirs(f"{_GPU}.model_runner.ExecuteModelState", Feature.SECOND_RUNNER)
class HasStatistics(Protocol):
    """Carries a step's statistics towards the front end."""

    cudagraph_stats: StepStatistics | None


@theirs(f"{_GPU}.async_utils.AsyncPoolingOutput", Feature.SECOND_RUNNER)
class PoolingOutput(Protocol):
    """A pooling step's result, while it is still being copied."""

    model_runner_output: HasStatistics


@theirs(f"{_GPU}.model_runner.GPUModelRunner", Feature.SECOND_RUNNER)
@theirs("vllm_ascend.worker.model_runner_v1.NPUModelRunner", Feature.FIRST_RUNNER)
class ModelRunner(Protocol):
    """Either of vLLM's model runners."""

    model: nn.Module
    vllm_config: VllmConfig
    compilation_config: CompilationConfig
    observability_config: ObservabilityConfig
    cudagraph_dispatcher: First[Dispatcher]
    input_batch: FirstFusion[FirstRecapture[RunningRequests]]
    input_ids: FirstFusion[MirroredBuffer]
    inputs_embeds: FirstFusion[MirroredBuffer]
    positions: FirstFusion[Tensor]
    mrope_positions: FirstFusion[MirroredBuffer]
    uses_mrope: FirstFusion[bool]
    drafter: FirstFusion[Drafter | None]
    use_compress: FirstRecapture[bool]
    input_buffers: Second[InputBuffers]
    model_state: Second[ModelState]
    speculator: Second[object]
    lora_capture_cases: Second[list[int]]
    execute_model_state: Second[HasStatistics]
    cudagraph_manager: Check[GraphManager]
    kv_cache_config: Check[KVCacheConfig]
    device: Check[torch.device]
    dp_size: Check[int]
    max_num_tokens: Host[Check[int]]
    block_tables: Fusion[Check[BlockTables]]
    model_config: Fusion[ModelConfig]
    intermediate_tensors: Fusion[IntermediateTensors | None]
    is_first_pp_rank: Fusion[bool]
    vocab_size: Fusion[int]
    max_model_len: Fusion[int]
    kv_caches: Host[Sequence[Tensor]]

    def get_model(self) -> nn.Module: ...
    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig) -> None: ...
    def capture_model(self) -> int: ...
    def _capture_cudagraphs(self) -> First[None]: ...
    def _model_forward(self) -> FirstFusion[object]: ...
    def pool(self) -> Second[PoolingOutput]: ...
    def needs_cudagraph_capture(self) -> Host[bool]: ...
    def _dummy_run(self, num_tokens: int, *, skip_attn: bool, is_profile: bool) -> Host[object]: ...


@theirs("vllm.v1.core.sched.output.SchedulerOutput")
class SchedulerOutput(Protocol):
    """What the scheduler asks of a step."""

    scheduled_new_reqs: Sequence[object]


@theirs("vllm.v1.worker.gpu_worker.Worker", Feature.HOST)
@theirs("vllm_ascend.worker.worker.NPUWorker", Feature.ASCEND)
class Worker(Protocol):
    """The platform's worker, which ours subclasses."""

    vllm_config: VllmConfig
    model_runner: ModelRunner
    device: torch.device

    def init_device(self) -> None: ...
    def load_model(self) -> None: ...
    def get_model(self) -> nn.Module: ...
    def compile_or_warm_up_model(self) -> object: ...
    def execute_model(self, scheduler_output: SchedulerOutput) -> object: ...
    def execute_dummy_batch(self) -> object: ...


@theirs("vllm.v1.worker.worker_base.WorkerWrapperBase")
class WorkerWrapper(Protocol):
    """Takes each remote call, and passes it to the worker."""

    worker: Worker


@theirs("vllm.v1.executor.uniproc_executor.UniProcExecutor")
class DirectExecutor(Protocol):
    """Calls the one worker that lives in the engine's process."""

    driver_worker: WorkerWrapper


@theirs("vllm.distributed.device_communicators.shm_broadcast.MessageQueue")
class CallQueue(Protocol):
    """Gives every rank each remote call, as a tuple that starts with the method."""

    def dequeue(self) -> tuple[object, ...]: ...


@theirs("vllm.v1.executor.multiproc_executor.WorkerProc")
class WorkerProcess(Protocol):
    """Runs a worker in a process of its own."""

    worker: WorkerWrapper
    rpc_broadcast_mq: CallQueue


@theirs("vllm_ascend.ascend_config.AscendCompilationConfig", Feature.ASCEND, Feature.FUSION)
class AscendCompilationConfig(Protocol):
    """vllm-ascend's switches for its compiler."""

    enable_static_kernel: bool
    enable_npugraph_ex: Dynamo[bool]


@theirs("vllm_ascend.ascend_config.SparseKVOffloadConfig", Feature.ASCEND, Feature.FUSION)
class SparseKVOffloadConfig(Protocol):
    """vllm-ascend's offload of the KV cache."""

    enabled: bool


@theirs("vllm_ascend.ascend_config.AscendConfig", Feature.ASCEND)
class AscendConfig(Protocol):
    """vllm-ascend's own settings."""

    ascend_compilation_config: AscendCompilationConfig
    sparse_kv_offload_config: Fusion[SparseKVOffloadConfig]
    enable_fused_mc2: int


@theirs("vllm_ascend.worker.device_metadata.DeviceMetadataExecutor", Feature.NONE)
class MetadataExecutor(Protocol):
    """Builds some models' attention metadata on a stream of its own."""

    stream: torch.Stream
    _external_stage_ready: dict[object, torch.Event]


@theirs("vllm_ascend.utils", Feature.ASCEND)
class AscendUtils(Protocol):
    """A function that 0.23 lacks, along with the setting that would have us call it."""

    def super_kernel_scope(self, scope: str, enabled: bool) -> Second[object]: ...


@theirs("vllm_ascend.compilation.updatable_graph.ParamProvider", Feature.ASCEND, Feature.CHECK)
class TaskParameters(Protocol):
    """Says which arguments of one attention call change from step to step."""

    def resolve(self, context: object) -> dict[str, object]: ...


@theirs("vllm_ascend.compilation.updatable_graph.UpdatableGraph", Feature.ASCEND, Feature.CHECK)
class UpdatableGraph(Protocol):
    """What attention calls on a FULL graph while it is captured."""

    def register_task(
        self, operation: Method, kwargs: dict[str, object], provider: TaskParameters
    ) -> None: ...
    def get_capture_resource(
        self, key: object, factory: Callable[[], object], use_max_workspace: bool
    ) -> object: ...


@theirs("vllm_ascend.attention.gdn", Feature.NONE)
class FlaImporter(Protocol):
    """One of the modules that import a gated delta network's kernels. We patch whichever do."""

    causal_conv1d_update: Method
    l2norm_fwd: Method


@theirs("torch_npu.npu.NPUGraph", Feature.ASCEND)
class NpuGraph(Protocol):
    """An aclgraph."""

    def capture_begin(self, pool: object) -> None: ...
    def capture_end(self) -> None: ...
    def replay(self) -> None: ...


@theirs("torch_npu._C._distributed_c10d.ProcessGroupHCCL", Feature.ASCEND)
class HcclGroup(Protocol):
    """The backend of a group of NPUs."""

    def get_hccl_comm_name(self, rank: int) -> str: ...


@theirs("vllm.compilation.compiler_interface.CompilerInterface", Feature.NONE)
class CompilerInterface(Protocol):
    """A hook of a compiler that 0.23 does not call."""

    def compile_factors(self, vllm_config: VllmConfig) -> dict[str, object]: ...


@theirs("vllm.platforms.cpu.CpuPlatform", Feature.NONE)
class PoolHook(Protocol):
    """A hook that vLLM calls, and declares in no base class."""

    def graph_pool_handle(self) -> object: ...


@theirs("vllm.v1.attention.backend.AttentionImpl", Feature.NONE)
class CacheUpdateHook(Protocol):
    """Another such hook."""

    do_kv_cache_update: Method


@theirs("triton.runtime.jit.JITFunction")
class TritonKernel(Protocol):
    """A function under `triton.jit`."""

    fn: Method


@theirs("vllm.v1.attention.backend.CommonAttentionMetadata", Feature.HOST)
class CommonAttentionMetadata(Protocol):
    """What every attention backend is told of a step."""

    block_table_tensor: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor
    mm_req_doc_ranges: object
    num_actual_tokens: int
    num_reqs: int


@theirs("vllm.v1.attention.selector.AttentionSelectorConfig", Feature.HOST)
class AttentionSelectorConfig(Protocol):
    """What kind of attention a layer asks for."""

    use_mla: bool
    use_sparse: bool


@theirs("vllm.model_executor.layers.fused_moe.config.FusedMoEConfig", Feature.HOST)
class ExpertsConfig(Protocol):
    """The settings of a layer's experts."""

    has_bias: bool


@theirs("vllm.model_executor.layers.fused_moe.routed_experts.RoutedExperts", Feature.HOST)
class Experts(Protocol):
    """A layer's experts. Their weights are registered by name, where no probe sees them."""

    activation: enum.Enum
    apply_router_weight_on_input: bool
    expert_map: Tensor | None
    w13_weight: Unneeded[Tensor]
    w2_weight: Unneeded[Tensor]
