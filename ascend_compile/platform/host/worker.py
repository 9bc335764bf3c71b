"""vLLM's GPU worker, with the CPU as its device."""

import vllm.v1.worker.cpu.shm  # noqa: I001  (first: it stands in for torch's streams and events)

import contextlib
import os

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from ascend_compile.devices.host import kernels
from ascend_compile.devices.host.build import library
from ascend_compile.graph_capture.observer import tensors_in
from ascend_compile.platform import compat, patching
from ascend_compile.platform.host import collectives, experts, integration, recurrent, runner_kernels

_LEAST_KV_CACHE_BYTES = 1 << 30


@LogitsProcessor.register_oot
class HostLogitsProcessor(LogitsProcessor):
    """The LM head is outside the compiled graph, so every level and baseline gets the same kernel."""

    def _apply_head(
        self, lm_head: object, hidden_states: torch.Tensor, embedding_bias: torch.Tensor | None
    ) -> torch.Tensor:
        if library() and self.head_dtype in (None, hidden_states.dtype) and hasattr(lm_head, "weight"):
            return kernels.linear(
                hidden_states, lm_head.weight, embedding_bias, vllm.envs.VLLM_BATCH_INVARIANT
            )
        return super()._apply_head(lm_head, hidden_states, embedding_bias)


class HostWorker(Worker):
    """Runs vLLM's GPU model runner on CPU tensors."""

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        patching.apply([*integration.PATCHES, collectives.plain_graph_capture])
        runner_kernels.register(self.vllm_config)
        experts.register()
        if self.model_config.is_hybrid:
            recurrent.register()
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        # vLLM has just cut torch to one thread, since beside a GPU the CPU only launches.
        if "OMP_NUM_THREADS" not in os.environ or os.environ.get(
            vllm.utils.torch_utils.OMP_NUM_THREADS_SET_BY_VLLM
        ):
            ranks = self.parallel_config.world_size_across_dp
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))

    @torch.inference_mode()
    def sleep(self, level: int = 1) -> None:
        """Frees nothing, but loses what a device would: the KV cache, and at level 2 the weights."""
        model = self.model_runner.model
        discarded = self._discardable_parameters(model) if level == 2 else set()
        for weight in self._get_sleep_parameters(model).values():
            if weight.untyped_storage().data_ptr() in discarded:
                weight.data.fill_(torch.nan if weight.is_floating_point() else 0)
        for cache in tensors_in(self.model_runner.kv_caches):
            cache.zero_()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Does nothing, since the memory never left."""

    def determine_available_memory(self) -> int:
        """Sizes the KV cache at 1 GiB, or for one request of full length, with no profiling."""
        if self.compilation_config.mode:
            # The first forward compiles. Dynamo would take a size of 1 for a constant.
            self.model_runner._dummy_run(
                min(16, self.model_runner.max_num_tokens), skip_attn=True, is_profile=True
            )
        tokens = self.model_config.max_model_len + 4 * self.cache_config.block_size
        one_request = tokens * compat.kv_bytes_per_token(self.vllm_config)
        return self.cache_config.kv_cache_memory_bytes or max(_LEAST_KV_CACHE_BYTES, one_request)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Captures the graphs, and skips vLLM's warm-up of the sampler, which gains nothing here."""
        if self.model_runner.needs_cudagraph_capture():
            self.model_runner.capture_model()
        set_random_seed(self.model_config.seed)
        config = self.compilation_config
        return CompilationTimes(
            language_model=config.compilation_time, encoder=config.encoder_compilation_time
        )
