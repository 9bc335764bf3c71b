"""Turns vLLM's capture batch, which is all padding, into one that the self-check can learn from."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_compile.checks.replay import Snapshot
from ascend_compile.graph_capture.observer import storage_id, tensors_in
from ascend_compile.platform import compat
from ascend_compile.platform.vllm_types import ModelRunner

_MOST_SLOTS = 16
"""No backend's block is smaller."""


class TrialBuffers(NamedTuple):
    """A runner's buffers, each with the batch's tokens in its first dimension."""

    ids: Sequence[Tensor]
    positions: Sequence[Tensor]
    states: object
    """What may reach a model in place of token ids: embeddings, or another model's or stage's states."""
    padding_flags: Sequence[Tensor]
    slots: Sequence[Tensor]
    """One for each group of caches."""
    vocabulary: int


class TrialBatch(ABC):
    """Gives the rows tokens and positions up to the last, and slots in the first and the last block.

    vLLM lends block 0 to no request. Once it is serving, another node may be reading any other.
    """

    def __init__(self, runner: ModelRunner, is_serving: bool) -> None:
        self._runner, self._is_serving = runner, is_serving
        layers = runner.compilation_config.static_forward_context.values()
        self._caches = [
            x for layer in layers for x in tensors_in(getattr(layer, "kv_cache", ())) if x.numel()
        ]
        self._cache_storages = set(map(storage_id, self._caches))

    def visible(self, tensor: Tensor) -> Tensor:
        if storage_id(tensor) not in self._cache_storages:
            return tensor
        return tensor[:1] if self._is_serving else tensor[:: max(len(tensor) - 1, 1)]

    @contextlib.contextmanager
    def filled(self, tokens: int, distinct_rows: int) -> Iterator[None]:
        """Must follow vLLM's own preparation of the batch. Afterwards every buffer is as that left it."""
        given, random = self._buffers(tokens), torch.Generator().manual_seed(0)
        states = [x[:tokens] for x in tensors_in(given.states) if x.is_floating_point() and len(x) >= tokens]
        changed = [
            *given.ids,
            *given.positions,
            *states,
            *given.padding_flags,
            *given.slots,
            *map(self.visible, self._caches),
        ]
        before = Snapshot({str(i): tensor for i, tensor in enumerate(changed)})
        rows = torch.arange(tokens) % distinct_rows
        last_position = self._runner.max_model_len - compat.query_length(self._runner.vllm_config)
        try:
            for buffers, most in (given.ids, given.vocabulary), (given.positions, last_position):
                for x in buffers:
                    numbers = torch.randint(most, (distinct_rows, *x.shape[1:]), generator=random)
                    numbers[0] = most - 1
                    x.copy_(numbers[rows])
            for x in states:
                x.copy_(torch.randn(distinct_rows, *x.shape[1:], generator=random)[rows])
            for flags in given.padding_flags:
                flags.fill_(False)
            for slots in given.slots:
                chosen = torch.arange(min(tokens, _MOST_SLOTS))
                if len(given.slots) == 1 and (end := self._count_slots()):
                    chosen[::2] = end - 1 - chosen[::2]
                slots[:_MOST_SLOTS] = chosen.to(slots)
            yield
        finally:
            before.restore()

    def _count_slots(self) -> int | None:
        """If every cache plainly has a row for each of the same slots, and so they end in its last block."""
        block = self._runner.vllm_config.cache_config.block_size
        counts = {x.shape[:2].numel() if x.ndim == 4 and x.shape[1] == block else None for x in self._caches}
        return counts.pop() if len(counts) == 1 and not self._is_serving else None

    @abstractmethod
    def _buffers(self, tokens: int) -> TrialBuffers: ...


class ManagersTrial(TrialBatch):
    """The second runner's buffers, and its drafter's."""

    def _buffers(self, tokens: int) -> TrialBuffers:
        runner = self._runner
        owners = [each for each in (runner, runner.speculator) if hasattr(each, "input_buffers")]
        buffers = [owner.input_buffers for owner in owners]
        ids, positions = [b.input_ids[:tokens] for b in buffers], [b.positions[:tokens] for b in buffers]
        if rope := getattr(runner.model_state, "rope_state", None):
            positions.append(rope.get_positions(tokens).movedim(-1, 0))
        states = [getattr(runner.speculator, name, None) for name in ("hidden_states", "inputs_embeds")]
        states.append(getattr(runner.intermediate_tensors, "tensors", None))
        if runner.model_config.supports_multimodal_inputs and runner.is_first_pp_rank:
            states.append(runner.model_state.dummy_inputs_embeds(tokens))
        flags, slots = runner.input_buffers.is_padding[:tokens], runner.block_tables.slot_mappings[:, :tokens]
        return TrialBuffers(ids, positions, states, [flags], list(slots), runner.vocab_size)
