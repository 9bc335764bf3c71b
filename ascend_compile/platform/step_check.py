"""`check=true` for a whole step: NaN in the padded rows, stray KV cache writes, and FULL against eager."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ascend_compile.graph_capture.check import Snapshot, check_cache_writes, check_padding, compare_with_eager
from ascend_compile.graph_capture.watch import tensors_in
from ascend_compile.platform.session import Session

Method = Callable[..., Any]


class StepChecker:
    def __init__(self, session: Session, runner: Any) -> None:
        self.session, self.runner = session, runner
        self.is_padding = torch.zeros(runner.max_num_tokens, dtype=torch.bool, device=runner.device)
        self.batch: Any = None
        self.metadata: Any = None
        self.model_inputs: dict[int, dict[str, Any]] = {}
        self.is_capturing = False

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """A FULL replay takes no inputs, so note those of its capture for the eager run."""

        def note(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
            self.model_inputs[kwargs["positions"].shape[-1]] = kwargs

        self.is_capturing = True
        try:
            with self.runner.model.register_forward_pre_hook(note, with_kwargs=True):
                yield
        finally:
            self.is_capturing = False

    def slots(self, padded: int) -> dict[str, Tensor]:
        """As the graph sees them, which is not how metadata that was built too early has them."""
        groups, mappings = self.runner.kv_cache_config.kv_cache_groups, self.runner.block_tables.slot_mappings
        return {
            layer: row[:padded]
            for group, row in zip(groups, mappings, strict=True)
            for layer in group.layer_names
        }

    def check_step(
        self, mode: str, padded: int, replay: Callable[[], Any], eager: Callable[[], Any], graph: Any = None
    ) -> Any:
        name, real = f"The {mode} graph for {padded} tokens", self.batch.num_tokens
        layers = self.runner.compilation_config.static_forward_context
        caches, slots = {}, {}
        for layer, mapping in self.slots(padded).items():
            for i, cache in enumerate(tensors_in(layers[layer].kv_cache)):
                key = f"{layer}[{i}]" if i else layer
                caches[key], slots[key] = cache, mapping.cpu()
        before = Snapshot(caches)
        self.is_padding[real:] = True
        try:
            output = replay()
            sizes = set(self.runner.block_tables.block_sizes)
            if len(sizes) == 1 and not self.runner.kv_cache_config.has_mamba_layers:
                check_cache_writes(name, before, slots, sizes.pop(), real)
            if graph:
                compare_with_eager(name, graph, output, eager, before, real)

            def from_the_start() -> None:
                before.restore()
                eager()

            check_padding(name, output, from_the_start, real, padded)
        finally:
            self.is_padding.fill_(False)
        return output


def poison_padding(session: Session, runner: Any) -> StepChecker:
    """Token ids cannot hold NaN, so it goes into their embeddings, inside the graph."""
    checker = StepChecker(session, runner)
    model = runner.get_model()
    for module in [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)][:1]:
        module.ascend_compile_is_padding = checker.is_padding
        module.register_forward_hook(_poison)
    return checker


def _poison(module: Any, args: Any, embeddings: Tensor) -> Tensor:
    return embeddings.masked_fill(module.ascend_compile_is_padding[: embeddings.shape[-2], None], torch.nan)


def remember_batch(checker: StepChecker, original: Method) -> Method:
    def prepare_attn(batch: Any, *args: Any, **kwargs: Any) -> Any:
        checker.batch, checker.metadata = batch, original(batch, *args, **kwargs)
        return checker.metadata

    return prepare_attn


def check_full_step(checker: StepChecker, original: Method) -> Method:
    def run_fullgraph(batch: Any) -> Any:
        tokens, runner = batch.num_tokens, checker.runner

        def eager() -> Any:
            with set_forward_context(
                checker.metadata,
                runner.vllm_config,
                num_tokens=tokens,
                num_tokens_across_dp=torch.full((runner.dp_size,), tokens, dtype=torch.int32)
                if runner.dp_size > 1
                else None,
                slot_mapping=checker.slots(tokens),
                is_padding=runner.input_buffers.is_padding[:tokens],
            ):
                return runner.model(**checker.model_inputs[tokens])

        return checker.check_step(
            "FULL", tokens, lambda: original(batch), eager, checker.session.full_graphs[batch]
        )

    return run_fullgraph


def check_piecewise_step(checker: StepChecker, original: Method) -> Method:
    def run_pw_graph(model: Any, inputs: dict[str, Any]) -> Any:
        if checker.is_capturing:
            return original(model, inputs)
        context = get_forward_context()

        def eager() -> Any:
            context.cudagraph_runtime_mode = CUDAGraphMode.NONE
            return model(**inputs)

        # Each piece compares itself with an eager run.
        return checker.check_step(
            "PIECEWISE", context.batch_descriptor.num_tokens, lambda: original(model, inputs), eager
        )

    return run_pw_graph
