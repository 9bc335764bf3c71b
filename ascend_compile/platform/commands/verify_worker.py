"""Turns single graphs and rewrites off in a live worker, so that `verify` can bisect without restarts."""

from collections.abc import Callable, Collection
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.backend.reproducer import whole_graph, write_case
from ascend_compile.fx.fragment import Fragment
from ascend_compile.platform import compat
from ascend_compile.platform.patching import apply, patch
from ascend_compile.platform.session import Session

GraphName = tuple[str, int]
"""A mode and a number of tokens."""
RewriteSite = tuple[str, str | None]
"""A rule and a source line, which together stand for one rewrite in every layer."""


class Switches:
    """Says which graphs may replay and which rewrites may be made."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.allowed: Collection[GraphName] | None = None
        self.used: dict[GraphName, None] = {}
        for manager, model in session.managers.items():
            if model == "target":
                apply([switched_dispatch], self, to=manager)

    def allow_graphs(self, allowed: Collection[GraphName] | None) -> None:
        """Lets only these graphs replay, or all for None. Other batches run uncaptured and unpadded."""
        self.allowed = allowed

    def graphs(self) -> tuple[list[GraphName], list[GraphName]]:
        """The graphs that ran, in order of first use, and all that were captured."""
        captured = [(g.mode, g.tokens or 0) for g in self._session.report.graphs if g.model == "target"]
        return list(self.used), list(dict.fromkeys(captured))

    def sizes(self) -> tuple[list[int], list[int]]:
        """The tokens of the mixed graphs and the requests of the decode graphs, of the kinds in use."""
        config = self._session.vllm_config.compilation_config
        mode, (mixed, decode) = config.cudagraph_mode, compat.capture_sizes(config)
        return (
            [] if mode.mixed_mode() == CUDAGraphMode.NONE else mixed,
            decode if mode.separate_routine() else [],
        )

    def allow_rewrites(self, allowed: Collection[RewriteSite] | None) -> list[RewriteSite]:
        """Compiles again, and returns the rewrites that were made, in the pipeline's order."""
        made: dict[RewriteSite, None] = {}

        def gate(rule: str, source: str | None, original: Fragment | None) -> bool:
            if allowed is None or (rule, source) in allowed:
                made[rule, source] = None
            return (rule, source) in made

        self._session.compiler.recompile(gate)
        return sorted(made, key=lambda site: list(catalogue().levels).index(site[0]))

    def cases(self, site: RewriteSite) -> list[dict[str, Any]]:
        """The code that a rewrite replaces. For a pass over whole graphs, that is every piece."""
        found = []

        def gate(rule: str, source: str | None, original: Fragment | None) -> bool:
            if original and (rule, source) == site:
                found.append(write_case(original))
            return True

        jobs = self._session.compiler.recompile(gate)
        return list(
            {str(case): case for case in found or [write_case(whole_graph(job)) for job in jobs]}.values()
        )

    def fused_at_capture(self) -> bool:
        return self._session.report.segments > 0

    def disabled(self) -> list[str]:
        return sorted(self._session.options.disable)


@patch(":dispatch", "No setting leaves out one graph of a running engine.")
def switched_dispatch(switches: Switches, original: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        batch = original(num_reqs, num_tokens, *args, **kwargs)
        name = batch.cg_mode.name, batch.num_tokens
        if batch.cg_mode == CUDAGraphMode.NONE:
            return batch
        if switches.allowed is None or name in switches.allowed:
            switches.used[name] = None
            return batch
        kept = {"num_active_loras": batch.num_active_loras, "num_ubatches": batch.num_ubatches}
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs, **kept)

    return dispatch
