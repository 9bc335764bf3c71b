"""Importing this gives the first rank more ops than the others, in its first layer, which change no value."""

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.qwen3 import Qwen3MLP

_init, _forward = Qwen3MLP.__init__, Qwen3MLP.forward


def _with_a_flag(mlp, *args, **kwargs):
    _init(mlp, *args, **kwargs)
    mlp.has_more_ops = get_tensor_model_parallel_rank() == 0 and ".0." in kwargs["prefix"]


def _with_more_ops(mlp, x):
    if mlp.has_more_ops:
        x = torch.nn.functional.gelu(x) * torch.zeros_like(x) * 2.0 + x
    return _forward(mlp, x)


Qwen3MLP.__init__, Qwen3MLP.forward = _with_a_flag, _with_more_ops


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
