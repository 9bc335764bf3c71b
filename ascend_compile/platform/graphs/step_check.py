"""`check=true` for a whole step: NaN in the padded rows, stray cache writes, and the replay against eager."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.kv_cache_interface import MambaSpec

from ascend_compile.checks import replay as check
from ascend_compile.frontends.capture.following.follower import Follower
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.graph_capture.observer import tensors_in, unobserved
from ascend_compile.platform.graphs.breakable import breaking
from ascend_compile.platform.graphs.fused_check import FusedGraph, Run
from ascend_compile.platform.graphs.fusion import Fused
from ascend_compile.platform.graphs.kv_connector import without_layer_hooks
from ascend_compile.platform.patching import patch
from ascend_compile.platform.session import Session, first_of_any_replica
from ascend_compile.platform.vllm_types import BatchDescriptor, Method, ModelRunner


class StepChecker:
    """Poisons a step's padding, and compares its replay with an eager run."""

    def __init__(self, session: Session, runner: ModelRunner) -> None:
        self.session, self.runner = session, runner
        self.model_inputs: dict[int, dict[str, object]] = {}
        self.fused: dict[BatchDescriptor, Fused] = {}
        self.renew_metadata: dict[int, Callable[[], None]] = {}
        """Gives the attention metadata of each size's capture the attributes that it began with."""
        self.is_capturing = False
        self._is_padding = torch.zeros(
            self.runner.max_num_tokens, dtype=torch.bool, device=self.runner.device
        )
        nan = torch.tensor(torch.nan, dtype=runner.vllm_config.model_config.dtype, device=runner.device)
        # Token ids cannot hold NaN, so it goes into their embeddings, inside the graph.
        for module in self.runner.get_model().modules():
            if isinstance(getattr(module, "base_layer", module), VocabParallelEmbedding):
                module.ascend_compile_is_padding = self._is_padding
                module.ascend_compile_nan = nan
                module.register_forward_hook(_poison)
                break

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """A FULL replay takes no inputs, so note those of its capture for the eager run."""

        def note(model: torch.nn.Module, args: object, kwargs: dict[str, Any]) -> None:
            tokens = kwargs["positions"].shape[-1]
            self.model_inputs[tokens] = kwargs
            self.renew_metadata[tokens] = _renewer(get_forward_context().attn_metadata)

        self.is_capturing = True
        self.fused.clear()
        try:
            with self.runner.model.register_forward_pre_hook(note, with_kwargs=True):
                yield
        finally:
            self.is_capturing = False

    def slots(self, padded: int) -> dict[str, Tensor]:
        """Each layer's KV cache slots, read from the buffer that the graph reads."""
        groups, mappings = self.runner.kv_cache_config.kv_cache_groups, self.runner.block_tables.slot_mappings
        return {
            layer: row[:padded]
            for group, row in zip(groups, mappings, strict=True)
            for layer in group.layer_names
        }

    def check_step(
        self,
        mode: str,
        inputs: dict[str, Any],
        replay: Method,
        eager: Method,
        graph: DeviceGraph | None,
        fused: tuple[FusedGraph, Run] | None,
    ) -> object:
        real, padded = self.session.step.batch.num_tokens, inputs["positions"].shape[-1]
        name = f"The {mode} graph for {padded} tokens"
        caches, states = self._caches()
        # A layer may write to its input, and the eager run must start from what the replay had.
        before = check.Snapshot({**caches, **states})
        with self._poisoned(inputs, real) as given:
            given_before = check.Snapshot(given)
            output = replay()
            self._check_writes(name, before, caches, states, real, padded)

            def from_the_start(run: Method, *args: object) -> object:
                unobserved(before.restore)
                unobserved(given_before.restore)
                with without_layer_hooks():
                    return _plain(run(*args))

            replayed, unfused = _plain(output), functools.partial(from_the_start, eager)
            if graph and fused:
                differing, _ = check.difference_from(unfused, graph, replayed, before, real)
                if first_of_any_replica(differing):
                    run = functools.partial(from_the_start, fused[1])
                    fused[0].check_replay(name, graph, replayed, run, unfused, before, real)
            elif graph:
                check.compare_with_eager(name, graph, replayed, unfused, before, real)
            check.check_padding(name, replayed, unfused, real, padded)
        return output

    @contextlib.contextmanager
    def _poisoned(self, inputs: dict[str, object], real: int) -> Iterator[dict[str, Tensor]]:
        """Yields the activations that reach the model from outside it."""
        named = {
            "inputs_embeds": inputs.get("inputs_embeds"),
            **(_plain(inputs.get("intermediate_tensors")) or {}),
        }
        given = {name: x for name, x in named.items() if x is not None and x.is_floating_point()}
        self._is_padding[real:] = True
        for x in given.values():
            x[real:] = torch.nan
        try:
            yield given
        finally:
            self._is_padding.fill_(False)
            for x in given.values():
                x[real:] = 0

    def _caches(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The KV caches, and the recurrent states."""
        layers = self.runner.compilation_config.static_forward_context
        caches: dict[str, Tensor] = {}
        states: dict[str, Tensor] = {}
        for group in self.runner.kv_cache_config.kv_cache_groups:
            for layer, spec in group.kv_cache_specs.items():
                found = states if isinstance(spec, MambaSpec) else caches
                for i, cache in enumerate(tensors_in(layers[layer].kv_cache)):
                    found[f"{layer}[{i}]" if i else layer] = cache
        return caches, states

    def _check_writes(
        self,
        name: str,
        before: check.Snapshot,
        caches: dict[str, Tensor],
        states: dict[str, Tensor],
        real: int,
        padded: int,
    ) -> None:
        """Layers of different groups share memory, so each may change wherever any group may write."""
        tables = self.runner.block_tables
        if states:
            requests = self.session.step.batch.num_reqs
            owned = [table[:requests].cpu().flatten() for table in tables.input_block_tables]
            # Block 0 belongs to no request, and padded rows may use it.
            check.check_state_writes(name, before, states, {0, *torch.cat(owned).tolist()})
        elif len(set(tables.block_sizes)) == 1:
            slots = tables.slot_mappings[:, :padded].cpu().T
            check.check_cache_writes(name, before, caches, slots, tables.block_sizes[0], real)


def _renewer(metadata: object) -> Callable[[], None]:
    """Sparse attention keeps results on its metadata, so a second forward would take another path."""
    fields = [getattr(each, "__dict__", {}) for each in tree_leaves(metadata)]
    before = [dict(each) for each in fields]

    def renew() -> None:
        for now, then in zip(fields, before, strict=True):
            now.clear()
            now.update(then)

    return renew


def _poison(module: Any, args: object, embeddings: Tensor) -> Tensor:
    is_padding = module.ascend_compile_is_padding[: embeddings.shape[-2], None]
    return torch.where(is_padding, module.ascend_compile_nan, embeddings)


def _plain(value: object) -> Any:
    """What passes between pipeline stages, as a dict."""
    return getattr(value, "tensors", value)


@patch(":run_fullgraph", "FULL replay has no hook.")
def check_full_step(checker: StepChecker, original: Method) -> Method:
    def run_fullgraph(batch: BatchDescriptor) -> object:
        tokens, runner = batch.num_tokens, checker.runner
        inputs, graph = checker.model_inputs[tokens], runner.cudagraph_manager.graphs[batch].ascend_compile
        across_dp = torch.full((runner.dp_size,), tokens, dtype=torch.int32)
        outputs, renew_metadata = list[object](), _renewer(checker.session.step.metadata)

        def eager() -> object:
            renew_metadata()
            with set_forward_context(
                checker.session.step.metadata,
                runner.vllm_config,
                num_tokens=tokens,
                num_tokens_across_dp=across_dp if runner.dp_size > 1 else None,
                slot_mapping=checker.slots(tokens),
                is_padding=runner.input_buffers.is_padding[:tokens],
            ):
                return runner.model(**inputs)

        def replay() -> object:
            outputs.append(original(batch))
            return outputs[0]

        def as_captured(follower: Follower) -> object:
            """vLLM's forward for a capture gives nothing, and leaves its result where a replay does."""
            checker.renew_metadata[tokens]()
            with checker.session.integration.updating(checker.session.step.metadata):
                checker.fused[batch].rehearse(follower, checker.fused[batch].forward)
            return outputs[0]

        fused = (checker.fused[batch].graph, as_captured) if batch in checker.fused else None
        return checker.check_step("FULL", inputs, replay, eager, graph, fused)

    return run_fullgraph


@patch(":run_pw_graph", "No hook sees a whole PIECEWISE step.")
def check_piecewise_step(checker: StepChecker, original: Method) -> Method:
    def run_pw_graph(model: torch.nn.Module, inputs: dict[str, object]) -> object:
        if checker.is_capturing:
            return original(model, inputs)
        context, breakable = get_forward_context(), checker.runner.cudagraph_manager.breakable_cg_runner

        def eager() -> object:
            context.cudagraph_runtime_mode = CUDAGraphMode.NONE
            with breaking(checker.session, unobserved) if breakable else contextlib.nullcontext():
                return model(**inputs)

        def as_captured(fused: Fused, follower: Follower) -> object:
            context.cudagraph_runtime_mode = CUDAGraphMode.PIECEWISE
            return fused.rehearse(follower, lambda mode: original(model, inputs))

        size = CUDAGraphMode.PIECEWISE, context.batch_descriptor.num_tokens
        fused = (
            (each.graph, functools.partial(as_captured, each))
            for batch, each in checker.fused.items()
            if (batch.cg_mode, batch.num_tokens) == size
            and batch.num_active_loras == context.batch_descriptor.num_active_loras
        )
        # Compiled pieces compare themselves with an eager run.
        entry = breakable and breakable.entry(context, (), inputs)
        return checker.check_step(
            "PIECEWISE",
            inputs,
            lambda: original(model, inputs),
            eager,
            entry and entry.graph,
            next(fused, None),
        )

    return run_pw_graph
