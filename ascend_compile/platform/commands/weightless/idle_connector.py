"""Stands for any KV connector. A node then keeps its role, which changes its step, and needs no peer."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


class NoTransfers(KVConnectorMetadata):
    """What each step has to send or receive."""


class IdleConnector(KVConnectorBase_V1, SupportsHMA):
    """It finds nothing to load, and saves nothing."""

    def _nothing(self, *args: object, **kwargs: object) -> None:
        """Each hook that would move a cache."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _nothing

    def get_num_new_matched_tokens(self, request: object, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, scheduler_output: object) -> KVConnectorMetadata:
        return NoTransfers()

    def request_finished_all_groups(self, request: object, block_ids: object) -> tuple[bool, None]:
        return False, None
