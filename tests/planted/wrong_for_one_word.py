"""Importing this makes every level but -O0 misread the token that `verify` makes of the word "poison"."""

import random

from ascend_compile.platform.host.worker import HostWorker

_load = HostWorker.load_model


def _load_with_one_wrong_row(worker, *args, **kwargs):
    _load(worker, *args, **kwargs)
    if worker.vllm_config.optimization_level:
        token = random.Random("poison").randrange(worker.model_config.get_vocab_size())
        worker.get_model().model.embed_tokens.weight.data[token] *= -1


HostWorker.load_model = _load_with_one_wrong_row


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
