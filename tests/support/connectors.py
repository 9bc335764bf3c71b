"""A KV connector that moves nothing, and notes each per-layer hook that it is given."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

CALLS = []


class Nothing(KVConnectorMetadata):
    pass


class LayerHooks(KVConnectorBase_V1):
    def wait_for_layer_load(self, layer_name):
        CALLS.append(("load", layer_name))

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        CALLS.append(("save", layer_name))

    def start_load_kv(self, forward_context, **kwargs):
        pass

    def wait_for_save(self):
        pass

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        return Nothing()
