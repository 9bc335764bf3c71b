"""PIECEWISE graphs: one for each piece of the model and each capture size."""

import contextlib
import functools
import logging
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.compilation.counter import compilation_counter
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.offloader.base import get_offloader
from vllm.platforms import current_platform

from ascend_compile.checks.replay import Snapshot, compare_with_eager
from ascend_compile.fx.nodes import input_name, placeholders
from ascend_compile.graph_capture.errors import StaleGraphError
from ascend_compile.graph_capture.graph import DeviceGraph
from ascend_compile.graph_capture.inputs import FrozenInputs
from ascend_compile.graph_capture.observer import CaptureObserver
from ascend_compile.ops.effects import CallArgs, CallKwargs
from ascend_compile.platform import compat
from ascend_compile.platform.session import GraphSize, Model, session_of
from ascend_compile.platform.vllm_types import (
    ForwardContext,
    GraphMode,
    Method,
    PaddedBatch,
    PieceOptions,
    VllmConfig,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    """One captured graph, with its inputs as they were and its result."""

    size: GraphSize
    graph: DeviceGraph
    names: list[str]
    inputs: FrozenInputs
    output: object


class PiecewiseGraphs:
    """Wraps one compiled piece: captures it at each size, and replays it if its inputs are in place."""

    def __init__(
        self,
        runnable: Method,
        vllm_config: VllmConfig,
        runtime_mode: GraphMode,
        cudagraph_options: PieceOptions | None = None,
    ) -> None:
        self.runnable, self.runtime_mode = runnable, runtime_mode
        self._session = session_of(vllm_config)
        self._name = f"{runtime_mode} graph of piece {len(self._session.wrappers)}"
        self._names: list[str] = []
        self._is_last = bool(cudagraph_options and cudagraph_options.weak_ref_output)
        self._compares = self._session.options.check
        # vLLM's memory profiler, and vllm-ascend's sleep and fault recovery, reach for these two by name.
        self.graph_pool = current_platform.get_global_graph_pool()
        self.concrete_aclgraph_entries: dict[Any, _Entry] = {}
        CUDAGraphWrapper._all_instances.add(self)
        self._session.integration.adopt(self)
        self._session.wrappers.append(self)

    def __getattr__(self, name: str) -> object:
        if name == "runnable":  # as in a copy that has no attributes yet
            raise AttributeError(name)
        return getattr(self.runnable, name)

    def unwrap(self) -> Method:
        return self.runnable

    def observers(self) -> list[tuple[GraphSize, CaptureObserver]]:
        return [(entry.size, entry.graph.observer) for entry in self.concrete_aclgraph_entries.values()]

    def clear_graphs(self) -> None:
        self.concrete_aclgraph_entries.clear()

    def take_graphs(self, batch: PaddedBatch, model: Model) -> list[object]:
        def facts(batch: PaddedBatch, model: Model) -> object:
            return batch.num_tokens, batch.num_active_loras, model

        entries, wanted = self.concrete_aclgraph_entries, facts(batch, model)
        return [entries.pop(key) for key, entry in [*entries.items()] if facts(*entry.size[1:]) == wanted]

    def __call__(self, *args: object, **kwargs: object) -> object:
        context = get_forward_context() if is_forward_context_available() else None
        if context is None or context.cudagraph_runtime_mode != self.runtime_mode:
            return self.runnable(*args, **kwargs)
        if (followed := self._session.followed) and followed.is_rehearsal:
            context.capturing = True
            with self._session.integration.rehearsing():
                return self._forward(args, kwargs)
        entry = self.entry(context, args, kwargs)
        if entry is None:
            return self._capture(context, args, kwargs)
        names, values = self._inputs(args, kwargs)
        if names != entry.names:
            changes = [f"its inputs differ in {', '.join(sorted({*names} ^ {*entry.names}))}"]
        else:
            changes = entry.inputs.changes(values)
        # Capturing again in mid-step is not safe: the pool counts the earlier pieces' results as free.
        if changes:
            if self._session.has_other_ranks_in_graphs():
                raise StaleGraphError(
                    f"{self._describe(context)} cannot replay, and the other ranks would: "
                    f"{'; '.join(changes)}. "
                    "Write to such a tensor in place, or start with -cc.cudagraph_mode=NONE"
                )
            if not self._session.has_skipped_a_graph:  # the later pieces follow, since their inputs then move
                logger.warning("%s does not replay in steps where %s", self._describe(context), changes[0])
            self._session.has_skipped_a_graph = True
            return self.runnable(*args, **kwargs)
        get_offloader().sync_prev_onload()  # the graph cannot wait for weights that an earlier step fetches
        if self._compares:
            self._replay_and_compare(entry, context, args)
        else:
            entry.graph.replay()
        return entry.output

    def entry(self, context: ForwardContext, args: CallArgs, kwargs: CallKwargs) -> _Entry | None:
        return self.concrete_aclgraph_entries.get(self._key(context, args, kwargs))

    def _capture(self, context: ForwardContext, args: CallArgs, kwargs: CallKwargs) -> object:
        pool = self._session.integration.pool
        get_offloader().sync_prev_onload()
        context.capturing = True  # vllm-ascend's layers read this
        with (
            compat.capture_pool(self.graph_pool, self._session.vllm_config),
            pool.capture(self._session.options.check) as graph,
            self._recording(graph),
        ):
            output = self._forward(args, kwargs)
            get_offloader().join_after_forward()
        borrowed = tree_map_only(Tensor, pool.weak_ref, output)
        names, values = self._inputs(args, kwargs)
        size = GraphSize("PIECEWISE", context.batch_descriptor, self._session.capturing_for)
        entry = _Entry(size, graph, names, FrozenInputs(names, values), borrowed)
        self.concrete_aclgraph_entries[self._key(context, args, kwargs)] = entry
        compilation_counter.num_cudagraph_captured += 1
        # The later pieces of this size must not reuse these results' memory. The next size may.
        return borrowed if self._is_last else output

    def _replay_and_compare(self, entry: _Entry, context: ForwardContext, args: CallArgs) -> None:
        named = zip(entry.names, args, strict=True)
        tokens = context.batch_descriptor.num_tokens
        before = Snapshot(
            {
                name: x
                for name, x in named
                if isinstance(x, Tensor) and tokens in x.shape[:2] and 0 not in x.stride()
            }
        )
        entry.graph.replay()
        compare_with_eager(
            self._describe(context), entry.graph, entry.output, lambda: self.runnable(*args), before
        )

    def _describe(self, context: ForwardContext) -> str:
        return f"The {self._name} for {context.batch_descriptor.num_tokens} tokens"

    def _key(self, context: ForwardContext, args: CallArgs, kwargs: CallKwargs) -> object:
        return context.batch_descriptor

    def _forward(self, args: CallArgs, kwargs: CallKwargs) -> object:
        run, followed = functools.partial(self.runnable, *args, **kwargs), self._session.followed
        return followed.follower.piece(run) if followed else run()

    def _recording(self, graph: DeviceGraph) -> contextlib.AbstractContextManager[None]:
        return self._session.integration.piece_scope()

    def _inputs(self, args: CallArgs, kwargs: CallKwargs) -> tuple[list[str], CallArgs]:
        self._names = self._names or self._input_names(args)
        return self._names, args

    def _input_names(self, args: CallArgs) -> list[str]:
        module = getattr(self.runnable, "graph", None)
        if module is None:
            return [f"input {i}" for i in range(len(args))]
        return [input_name(node) for node in placeholders(module.graph)]
