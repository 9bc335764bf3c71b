"""Turns vLLM's capture batch, which is all padding, into one that the self-check can learn from."""

import contextlib
from collections.abc import Iterator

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


class TrialBatch:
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
        runner, random = self._runner, torch.Generator().manual_seed(seed)
        owners = runner, runner.speculator
        buffers = [owner.input_buffers for owner in owners if hasattr(owner, "input_buffers")]
        numbers = [each.input_ids[:tokens] for each in buffers] + [
            each.positions[:tokens] for each in buffers
        ]
        if rope := getattr(runner.model_state, "rope_state", None):
            numbers.append(rope.get_positions(tokens).movedim(-1, 0))
        activations = [x[:tokens] for x in self._activations(tokens)]
        flags, slots = runner.input_buffers.is_padding[:tokens], runner.block_tables.slot_mappings[:, :tokens]
        changed = [*numbers, *activations, flags, slots, *map(self.visible, self._caches)]
        before = Snapshot({str(i): tensor for i, tensor in enumerate(changed)})
        rows = torch.arange(tokens) % _DISTINCT_ROWS
        most = min(_LOW_TOKEN_IDS, runner.vocab_size, runner.max_model_len // 2)
        try:
            for x in numbers:
                x.copy_(torch.randint(1, most, (_DISTINCT_ROWS, *x.shape[1:]), generator=random)[rows])
            for x in activations:
                x.copy_(torch.randn(_DISTINCT_ROWS, *x.shape[1:], generator=random)[rows])
            flags.fill_(False)
            slots[:, :_MOST_SLOTS] = torch.arange(min(tokens, _MOST_SLOTS)).to(slots)
            yield
        finally:
            before.restore()

    def _activations(self, tokens: int) -> list[Tensor]:
        """What reaches a model in place of token ids: embeddings, or another model's or stage's states."""
        runner = self._runner
        found: list[object] = [
            getattr(runner.speculator, name, None) for name in ("hidden_states", "inputs_embeds")
        ]
        found.append(getattr(runner.intermediate_tensors, "tensors", None))
        if runner.model_config.supports_multimodal_inputs and runner.is_first_pp_rank:
            found.append(runner.model_state.dummy_inputs_embeds(tokens))
        return [x for x in tensors_in(found) if x.is_floating_point() and len(x) >= tokens]
