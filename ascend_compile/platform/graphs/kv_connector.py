"""A KV connector's per-layer hooks are Python inside attention, which a FULL replay would skip."""

import contextlib
from collections.abc import Iterator

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention

from ascend_compile.platform.vllm_types import VllmConfig


@contextlib.contextmanager
def layer_hooks(vllm_config: VllmConfig, metadata: dict[str, object] | None) -> Iterator[None]:
    """Waits for every layer's load before the replay, and saves every layer after it."""
    if not (metadata and has_kv_transfer_group() and get_kv_transfer_group().has_connector_metadata()):
        yield
        return
    connector, known = get_kv_transfer_group(), vllm_config.compilation_config.static_forward_context
    layers = {
        name: layer
        for name, layer in known.items()
        if name in metadata and isinstance(layer, Attention | MLAAttention)
    }
    # `set_forward_context` would have data-parallel ranks agree on a batch, and not all of them come here.
    context = create_forward_context(metadata, vllm_config)
    with override_forward_context(context):
        for name in layers:
            connector.wait_for_layer_load(name)
    yield
    with override_forward_context(context):
        for name, layer in layers.items():
            connector.save_kv_layer(name, layer.kv_cache, metadata[name])


@contextlib.contextmanager
def without_layer_hooks() -> Iterator[None]:
    """Hides the connector while a step runs a second time, since it may count on one call of each hook."""
    if not (has_kv_transfer_group() and (connector := get_kv_transfer_group()).has_connector_metadata()):
        yield
        return
    metadata, connector._connector_metadata = connector._connector_metadata, None
    try:
        yield
    finally:
        connector._connector_metadata = metadata
