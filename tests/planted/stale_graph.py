"""Importing this makes the FULL graph for 4 tokens, or for STALE_TOKENS, keep its capture's lengths."""

import os

from ascend_compile.platform.host.attention import HostMetadataBuilder

_build = HostMetadataBuilder.build_for_cudagraph_capture


def _build_with_a_private_copy(builder, common):
    metadata = _build(builder, common)
    if metadata.num_actual_tokens == int(os.environ.get("STALE_TOKENS", 4)):
        metadata.lengths = metadata.lengths.clone()
    return metadata


HostMetadataBuilder.build_for_cudagraph_capture = _build_with_a_private_copy


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
