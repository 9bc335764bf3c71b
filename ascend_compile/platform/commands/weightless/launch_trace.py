"""Reads what one decode step launches from a stand-in NPU, which writes each launch down as it runs it."""

import bisect
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import torch

from ascend_compile.platform import compat
from ascend_compile.platform.commands.engine import OfflineEngine
from ascend_compile.platform.commands.vllm_types import Worker
from ascend_compile.platform.commands.weightless.layer_kinds import decoder_layers
from ascend_compile.timing.step import Launch
from ascend_compile.timing.work import LaunchedTensor, Load, kind_of, work_of

T = TypeVar("T")
_PROMPT_TOKENS = 4
# The first steps after a prefill still update state that a steady step leaves alone.
_SETTLING_STEPS = 3


def decode_launches(
    engine: OfflineEngine, requests: int, context: int, layer_counts: Sequence[int] = ()
) -> list[Launch]:
    """The first rank's launches, from the runner's to the sampler's, with the work of `context` tokens."""
    config = engine.config
    budget = config.scheduler_config.max_num_batched_tokens
    steps = 2 * math.ceil(requests * _PROMPT_TOKENS / budget) + _SETTLING_STEPS
    vocabulary = config.model_config.get_vocab_size()
    prompts = [[(i + j) % vocabulary for j in range(_PROMPT_TOKENS)] for i in range(requests)]
    names = engine.submit(prompts, (steps + 4) * compat.query_length(config))
    for _ in range(steps):
        engine.engine.step()
    engine.in_workers(_start_tracing)
    engine.engine.step()
    launches = engine.in_workers(_stop_tracing, requests, context, layer_counts)
    engine.engine.abort_request(names)
    while engine.engine.has_unfinished_requests():
        engine.engine.step()
    return list(launches)


class _Ranges(Generic[T]):
    """Labels for ranges of addresses that do not overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int, T]]) -> None:
        self._ranges = sorted(ranges, key=lambda each: each[0])

    def at(self, address: int) -> T | None:
        i = bisect.bisect(self._ranges, address, key=lambda each: each[0])
        if i and address < sum(self._ranges[i - 1][:2]):
            return self._ranges[i - 1][2]
        return None


def _start_tracing(worker: Worker) -> None:
    torch.get_device_module(worker.device).synchronize()
    handle, os.environ["NULL_NPU_TRACE"] = tempfile.mkstemp(prefix="ascend_compile_", suffix=".jsonl")
    os.close(handle)


def _stop_tracing(worker: Worker, requests: int, context: int, layer_counts: Sequence[int]) -> list[Launch]:
    torch.get_device_module(worker.device).synchronize()
    path = Path(os.environ.pop("NULL_NPU_TRACE"))
    lines = path.read_text().splitlines()
    path.unlink()

    layers = decoder_layers(worker.get_model(), worker.vllm_config)
    owners, lasting = _layers_by_address(layers), _lasting_memory(worker)
    tokens = requests * compat.query_length(worker.vllm_config)
    launches, count, load = [], 1, _load(worker, requests, context)
    last_layer, is_over = len(layer_counts) - 1, False
    for kernel, tensors, ranks, is_replayed in map(json.loads, lines):
        # A compiler may copy weights back after the last layer, and what follows those is in no layer.
        count = 1 if is_over else count
        # A layer's launches begin with the first that reads one of its weights.
        for layer in (i for address, *_ in tensors if (i := owners.at(address)) is not None):
            count = layer_counts[layer] if layer_counts else 1
            is_over |= layer == last_layer and kind_of(kernel) in ("matmul", "experts")
            load = _load(worker, requests, min([context, *_windows(layers[layer])]))
        if kind_of(kernel) == "attention":  # a latent cache is given as both key and value
            tensors = list({address: (address, *rest) for address, *rest in tensors}.values())
        operands = [
            LaunchedTensor(
                sizes, itemsize, is_table or bool(lasting.at(address) and sizes[1:] and sizes[0] > tokens)
            )
            for address, sizes, itemsize, is_table in tensors
        ]
        work = work_of(kernel, operands, load, ranks)
        launches.append(Launch(kernel.removeprefix("aclnn"), work, is_replayed, count))
    return launches


def _load(worker: Worker, requests: int, context: int) -> Load:
    config = worker.vllm_config
    model, parallel = config.model_config, config.parallel_config
    ranks = parallel.data_parallel_size * parallel.tensor_parallel_size
    return Load(
        requests,
        context,
        requests * compat.query_length(config) * parallel.data_parallel_size,
        model.get_num_experts(),
        compat.experts_per_token(model) if model.is_moe else 0,
        ranks if parallel.enable_expert_parallel else 1,
    )


def _windows(layer: torch.nn.Module) -> list[int]:
    windows = (getattr(module, "sliding_window", None) for module in layer.modules())
    return [window for window in windows if isinstance(window, int) and window > 0]


def _layers_by_address(layers: Sequence[torch.nn.Module]) -> _Ranges[int]:
    weights = {(p.data_ptr(), p.nbytes, i) for i, layer in enumerate(layers) for p in layer.parameters()}
    users = Counter(address for address, _, _ in weights)
    return _Ranges(weight for weight in weights if users[weight[0]] == 1)


def _lasting_memory(worker: Worker) -> _Ranges[bool]:
    """What is held between steps. A Triton kernel is given such a buffer whole, and reads a few rows."""
    blocks = []
    for segment in torch.get_device_module(worker.device).memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            blocks.append((address, block["size"], block["state"] == "active_allocated"))
            address += block["size"]
    return _Ranges(blocks)
