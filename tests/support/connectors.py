"""A KV connector that moves nothing, and notes each per-layer hook that it is given."""

from ascend_compile.platform.commands.weightless.idle_connector import IdleConnector

CALLS = []


class LayerHooks(IdleConnector):
    def wait_for_layer_load(self, layer_name):
        CALLS.append(("load", layer_name))

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        CALLS.append(("save", layer_name))
