"""Drops the first runner's graphs, and lets it capture again while requests are running."""

import contextlib
from collections.abc import Iterator

from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform

from ascend_compile.platform import compat
from ascend_compile.platform.vllm_types import Feature, ModelRunner


class WrappedGraphs:
    """The `RunnerGraphs` of the first runner."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    def why_only_once(self) -> str | None:
        if lacking := compat.why_without(Feature.FIRST_RECAPTURE, "ascend"):
            return f"{lacking}, and so captures only once"
        if self._runner.use_compress:
            return "this model's capture would clear the state of running requests"
        return None

    def stop_using(self) -> None:
        self._runner.cudagraph_dispatcher.keys_initialized = False

    @contextlib.contextmanager
    def capturing_again(self) -> Iterator[None]:
        """A dummy run writes a recurrent state through the block tables, so they name block 0 meanwhile."""
        from vllm_ascend.compilation.acl_graph import _acl_graph_wrappers
        from vllm_ascend.device_allocator.sleep_mem_optimized import AclGraphSleepWakeupManager

        AclGraphSleepWakeupManager.clear_all_attention_workspaces()
        AclGraphSleepWakeupManager.reset_all_graph_params()
        # A pool whose graphs have all gone may not be used again.
        type(current_platform)._global_graph_pool = None
        for wrapper in _acl_graph_wrappers:
            wrapper.graph_pool = current_platform.get_global_graph_pool()
        tables = [each.block_table for each in self._runner.input_batch.block_table.block_tables]
        live = [table.np.copy() for table in tables]
        try:
            for table in tables:
                table.np.fill(0)
                table.copy_to_gpu()
            with set_current_vllm_config(self._runner.vllm_config):
                yield
        finally:
            for table, rows in zip(tables, live, strict=True):
                table.np[:] = rows
                table.copy_to_gpu()
