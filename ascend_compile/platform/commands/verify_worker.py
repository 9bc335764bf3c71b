"""Turns single graphs and rewrites off in a live worker, so that `verify` can bisect without restarts."""

from collections.abc import Collection, Iterator
from typing import cast

from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.reproducer import whole_graph, write_case
from ascend_compile.files import Json
from ascend_compile.fx.fragment import Fragment
from ascend_compile.platform import compat
from ascend_compile.platform.commands.vllm_types import GraphName, RewriteSite, VllmConfig
from ascend_compile.platform.graphs.guard import GraphGuard
from ascend_compile.platform.patching import apply, patch
from ascend_compile.platform.vllm_types import Method


class Switches:
    """Says which graphs may replay and which rewrites may be made."""

    def __init__(self, guard: GraphGuard) -> None:
        self._guard, self._session = guard, (session := guard.session)
        self.allowed: Collection[GraphName] | None = None
        self.used: dict[GraphName, None] = {}
        self.step_sizes: set[int] = set()
        for manager, model in session.managers.items():
            if model == "target":
                apply([switched_dispatch], self, to=manager)
        if not guard.has_managers:
            apply([switched_first_dispatch], self, to=guard.runner.cudagraph_dispatcher)

    def admits(self, mode: CUDAGraphMode, batch: BatchExecutionDescriptor) -> bool:
        """Notes a step's choice of graph, and says whether it stands."""
        self.step_sizes.add(batch.num_tokens)
        if mode == CUDAGraphMode.NONE:
            return True
        name = self._name(mode.name, batch)
        if is_allowed := self.allowed is None or name in self.allowed:
            self.used[name] = None
        return is_allowed

    def _name(self, mode: str, batch: BatchExecutionDescriptor) -> GraphName:
        if mode != "FULL":
            per_request = 0
        elif self._guard.has_managers:
            per_request = batch.uniform_token_count or batch.max_query_len or 0
        else:
            per_request = batch.uniform * compat.query_length(self._session.vllm_config)
        return mode, batch.num_tokens, batch.num_active_loras, per_request

    def allow_graphs(self, allowed: Collection[GraphName] | None) -> None:
        """Lets only these graphs replay, or all for None. Other batches run uncaptured and unpadded."""
        self.allowed = allowed

    def captured(self) -> list[GraphName]:
        sizes = self._session.observers()
        return sorted({self._name(mode, batch) for mode, batch, model in sizes if model == "target"})

    def take_used(self) -> list[GraphName]:
        """The graphs that ran since the last call, in order of first use."""
        used, self.used = list(self.used), {}
        return used

    def is_idle(self) -> bool:
        """Whether nothing of ours is in this engine's steps."""
        report = self._session.report
        return not (report.pieces or report.segments or self.captured())

    def gaps(self) -> list[str]:
        """What a server with these flags may run, and no step so far has."""
        return list(self._gaps())

    def _gaps(self) -> Iterator[str]:
        session, config = self._session, cast(VllmConfig, self._session.vllm_config)
        if drafts := sum(size.model == "drafter" for size in session.observers()):
            yield f"the drafter's {drafts} graphs, which change only how many drafts are accepted"
        if config.parallel_config.data_parallel_size > 1:
            yield "the logits of every replica but the first, and steps in which the replicas' batches differ"
        if config.lora_config:
            yield "requests for a LoRA adapter"
        if config.model_config.is_multimodal_model:
            yield "inputs other than text"
        if session.has_skipped_a_graph:
            yield "some PIECEWISE graphs, which did not replay because their inputs had moved"
        for sizes in config.compilation_config.get_compile_ranges() if session.report.pieces else ():
            if not any(size in sizes for size in self.step_sizes):
                yield f"the code that was compiled for {sizes.start} to {sizes.end} tokens"

    def sizes(self) -> tuple[list[int], list[int]]:
        """The tokens of the mixed graphs and the requests of the decode graphs, of the kinds in use."""
        config = self._session.vllm_config.compilation_config
        mode, (mixed, decode) = config.cudagraph_mode, compat.capture_sizes(config)
        if not compat.has_decode_sizes(config):  # one list serves both kinds
            return mixed, [n // compat.query_length(self._session.vllm_config) for n in mixed]
        return (
            [] if mode.mixed_mode() == CUDAGraphMode.NONE else mixed,
            decode if mode.separate_routine() else [],
        )

    def allow_rewrites(self, allowed: Collection[RewriteSite] | None, at_capture: bool) -> list[RewriteSite]:
        """Compiles one front end's graphs again, and returns the rewrites that it made, in their order."""
        made: dict[RewriteSite, None] = {}

        def gate(rule: str, source: str | None, original: Fragment | None) -> bool:
            if allowed is None or (rule, source) in allowed:
                made[rule, source] = None
            return (rule, source) in made

        self._session.compiler.recompile(gate, at_capture)
        if at_capture:
            self._guard.recapture()
        return sorted(made, key=lambda site: list(catalogue().levels).index(site[0]))

    def cases(self, site: RewriteSite, at_capture: bool) -> list[Json]:
        """The code that a rewrite replaces. For a pass over whole graphs, that is every piece."""
        found = []

        def gate(rule: str, source: str | None, original: Fragment | None) -> bool:
            if original and (rule, source) == site:
                found.append(write_case(original))
            return True

        jobs = self._session.compiler.recompile(gate, at_capture)
        return list(
            {str(case): case for case in found or [write_case(whole_graph(job)) for job in jobs]}.values()
        )

    def fused_at_capture(self) -> bool:
        return self._session.report.segments > 0

    def why_not_fused_at_capture(self) -> list[str]:
        report = self._session.report
        off = [each.reason for each in report.settings if each.name == "capture_fusion"]
        return list(dict.fromkeys(filter(None, [*off, *self._session.fuser.refusals])))

    def disabled(self) -> list[str]:
        return sorted(self._session.options.disable)


_NO_SETTING = "No setting leaves out one graph of a running engine."


@patch(":dispatch", _NO_SETTING)
def switched_dispatch(switches: Switches, original: Method) -> Method:
    def dispatch(num_reqs: int, num_tokens: int, *args: object, **kwargs: object) -> object:
        batch = original(num_reqs, num_tokens, *args, **kwargs)
        if switches.admits(batch.cg_mode, batch):
            return batch
        kept = {"num_active_loras": batch.num_active_loras, "num_ubatches": batch.num_ubatches}
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs, **kept)

    return dispatch


@patch(":dispatch", _NO_SETTING)
def switched_first_dispatch(switches: Switches, original: Method) -> Method:
    def dispatch(num_tokens: int, *args: object, **kwargs: object) -> object:
        chosen = original(num_tokens, *args, **kwargs)
        return chosen if switches.admits(*chosen) else (CUDAGraphMode.NONE, BatchDescriptor(num_tokens))

    return dispatch
