"""Reads what one step does from a stand-in NPU, which writes each task down as it runs it."""

import bisect
import json
import math
import os
import random
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

import torch

from ascend_compile.files import as_type
from ascend_compile.platform import compat
from ascend_compile.platform.commands.engine import OfflineEngine
from ascend_compile.platform.commands.vllm_types import Worker
from ascend_compile.platform.commands.weightless.layer_kinds import decoder_layers
from ascend_compile.timing.trace import Stretch, TraceEntry
from ascend_compile.timing.work import Load, kind_of

T = TypeVar("T")
_PROMPT_TOKENS = 4
# The first steps after a prefill still update state that a steady step leaves alone.
_SETTLING_STEPS = 3
_READ_WEIGHTS = ("matmul", "experts")


def trace_step(
    engine: OfflineEngine, requests: int, context: int, layer_counts: Sequence[int] = (), prompt: int = 0
) -> list[Stretch]:
    """The first rank's step, from the runner to the sampler, with the work of `context` tokens a request."""
    config = engine.config
    budget = config.scheduler_config.max_num_batched_tokens
    steps = 2 * math.ceil(requests * _PROMPT_TOKENS / budget) + _SETTLING_STEPS
    vocabulary = config.model_config.get_vocab_size()

    def submit(lengths: Sequence[int], count: int) -> list[str]:
        tokens = random.Random(engine.submitted)  # no prompt may hit the prefix cache
        return engine.submit([tokens.choices(range(vocabulary), k=n) for n in lengths], count)

    names = submit([_PROMPT_TOKENS] * requests, (steps + 4 + _SETTLING_STEPS) * compat.query_length(config))
    for step in range(steps + _SETTLING_STEPS * bool(prompt)):
        if prompt and step == steps:  # the first such step makes what later ones keep
            submit([prompt], 1)
        engine.engine.step()
    names += submit([prompt], 1) if prompt else []
    engine.in_workers(_start_tracing)
    engine.engine.step()
    trace = engine.in_workers(_stop_tracing, Load(requests, context, prompt=prompt), layer_counts)
    engine.engine.abort_request(names)
    while engine.engine.has_unfinished_requests():
        engine.engine.step()
    return list(trace)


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


def _stop_tracing(worker: Worker, asked: Load, layer_counts: Sequence[int]) -> list[Stretch]:
    torch.get_device_module(worker.device).synchronize()
    path = Path(os.environ.pop("NULL_NPU_TRACE"))
    entries = [as_type(TraceEntry, json.loads(line), "the trace") for line in path.read_text().splitlines()]
    path.unlink()

    layers = decoder_layers(worker.get_model(), worker.vllm_config)
    owners, lasting, load = _layers_by_address(layers), _lasting_memory(worker), _load(worker, asked)
    tokens = asked.requests * compat.query_length(worker.vllm_config) + asked.prompt
    trace, latest = [Stretch([], load)], -1
    for entry in entries:
        kind = kind_of(entry.name) if entry.action == "launch" else None
        # A layer begins with the first launch that reads one of its weights.
        layer = max((i for x in entry.addresses if (i := owners.at(x)) is not None), default=-1)
        # Arithmetic on weights may be done for all layers ahead of the first, which has a matmul.
        if layer > latest and kind != "prefetch" and (latest >= 0 or kind in _READ_WEIGHTS):
            window = min(_windows(layers[latest := layer]), default=None)
            count = layer_counts[layer] if layer_counts else 1
            trace.append(Stretch([], replace(load, window=window), count, layer))
        elif latest < 0 <= layer and kind != "prefetch" and layer_counts:
            trace += [Stretch([_with_tables(entry, kind, lasting, tokens)], load, layer_counts[layer])]
            trace += [Stretch([], load)]
            continue
        trace[-1].entries.append(_with_tables(entry, kind, lasting, tokens))
    return trace


def _with_tables(entry: TraceEntry, kind: str | None, lasting: _Ranges[bool], tokens: int) -> TraceEntry:
    pairs = [*zip(entry.addresses, entry.operands, strict=True)]
    if kind == "attention":  # a latent cache is given as both key and value
        pairs = [*dict(pairs).items()]
    operands = [
        replace(x, is_table=x.is_table or bool(lasting.at(address) and x.sizes[1:] and x.sizes[0] > tokens))
        for address, x in pairs
    ]
    return replace(entry, operands=operands, addresses=[address for address, _ in pairs])


def _load(worker: Worker, asked: Load) -> Load:
    config = worker.vllm_config
    model, parallel = config.model_config, config.parallel_config
    tokens = asked.requests * compat.query_length(config) + asked.prompt
    return replace(
        asked,
        routed_tokens=tokens * parallel.data_parallel_size,
        experts=model.get_num_experts(),
        picks=compat.experts_per_token(model) if model.is_moe else 0,
        expert_ranks=compat.expert_ranks(config),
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
