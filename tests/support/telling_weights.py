"""Importing this gives dummy weights real sizes. vLLM's are near 0, so every fault gives the same tokens."""

import zlib

import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


class Loaded:
    """As a worker's extension, it has each worker import this module."""


def _load_weights(loader, model, config):
    for name, weight in model.named_parameters():
        seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=seeded)
        if "norm" in name:
            noise = 1 + 0.2 * noise
        elif weight.ndim > 1 and "embed" not in name:
            noise *= (3 if "lm_head" in name else 1) * weight.shape[-1] ** -0.5
        weight.data.copy_(noise)


DummyModelLoader.load_weights = _load_weights
