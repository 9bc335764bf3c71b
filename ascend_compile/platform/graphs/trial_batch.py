"""Turns vLLM's capture batch, which is all padding, into one that the self-check can learn from."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_compile.checks.replay import Snapshot
from ascend_compile.graph_capture.observer import storage_id, tensors_in
from ascend_compile.platform.vllm_types import ModelRunner

_DISTINCT_ROWS = 3
"""Rows repeat, so that a large batch meets no more near ties between experts than a small one."""
_LOW_TOKEN_IDS = 100
_MOST_SLOTS = 16
"""No backend's block is smaller."""


class TrialBuffers(NamedTuple):
    """A runner's buffers, each with the batch's tokens in its first dimension."""

    numbers: Sequence[Tensor]
    """Token ids and positions."""
    states: object
    """What may reach a model in place of token ids: embeddings, or another model's or stage's states."""
    padding_flags: Sequence[Tensor]
    slots: Sequence[Tensor]
    vocabulary: int


class TrialBatch(ABC):
    """Gives the rows tokens, positions and slots in block 0, which vLLM lends to no request."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        layers = runner.compilation_config.static_forward_context.values()
        self._caches = [
            x for layer in layers for x in tensors_in(getattr(layer, "kv_cache", ())) if x.numel()
        ]
        self._cache_storages = set(map(storage_id, self._caches))

    def visible(self, tensor: Tensor) -> Tensor:
        return tensor[:1] if storage_id(tensor) in self._cache_storages else tensor

    @contextlib.contextmanager
    def filled(self, tokens: int, seed: int) -> Iterator[None]:
        """Must follow vLLM's own preparation of the batch. Afterwards every buffer is as that left it."""
        given, random = self._buffers(tokens), torch.Generator().manual_seed(seed)
        states = [x[:tokens] for x in tensors_in(given.states) if x.is_floating_point() and len(x) >= tokens]
        changed = [
            *given.numbers,
            *states,
            *given.padding_flags,
            *given.slots,
            *map(self.visible, self._caches),
        ]
        before = Snapshot({str(i): tensor for i, tensor in enumerate(changed)})
        rows = torch.arange(tokens) % _DISTINCT_ROWS
        most = min(_LOW_TOKEN_IDS, given.vocabulary, self._runner.max_model_len // 2)
        try:
            for x in given.numbers:
                x.copy_(torch.randint(1, most, (_DISTINCT_ROWS, *x.shape[1:]), generator=random)[rows])
            for x in states:
                x.copy_(torch.randn(_DISTINCT_ROWS, *x.shape[1:], generator=random)[rows])
            for flags in given.padding_flags:
                flags.fill_(False)
            for slots in given.slots:
                slots[:_MOST_SLOTS] = torch.arange(min(tokens, _MOST_SLOTS)).to(slots)
            yield
        finally:
            before.restore()

    @abstractmethod
    def _buffers(self, tokens: int) -> TrialBuffers: ...


class ManagersTrial(TrialBatch):
    """The second runner's buffers, and its drafter's."""

    def _buffers(self, tokens: int) -> TrialBuffers:
        runner = self._runner
        owners = [each for each in (runner, runner.speculator) if hasattr(each, "input_buffers")]
        buffers = [owner.input_buffers for owner in owners]
        numbers = [x[:tokens] for x in (*(b.input_ids for b in buffers), *(b.positions for b in buffers))]
        if rope := getattr(runner.model_state, "rope_state", None):
            numbers.append(rope.get_positions(tokens).movedim(-1, 0))
        states = [getattr(runner.speculator, name, None) for name in ("hidden_states", "inputs_embeds")]
        states.append(getattr(runner.intermediate_tensors, "tensors", None))
        if runner.model_config.supports_multimodal_inputs and runner.is_first_pp_rank:
            states.append(runner.model_state.dummy_inputs_embeds(tokens))
        flags, slots = runner.input_buffers.is_padding[:tokens], runner.block_tables.slot_mappings[:, :tokens]
        return TrialBuffers(numbers, states, [flags], list(slots), runner.vocab_size)
