"""NumPy in place of the runner's Triton kernels that every step launches.

All the others run in Triton's interpreter, which is right but takes milliseconds for each program.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from ascend_compile.platform.patching import apply, patch
from ascend_compile.platform.vllm_types import BlockTables, Method, VllmConfig

_TABLES = "vllm.v1.worker.gpu.block_table:BlockTables"
_RAW_POINTERS = "Its Triton kernel takes raw pointers, so the kernel registry cannot stand in for it."


def register(vllm_config: VllmConfig) -> None:
    gpu = "vllm.v1.worker.gpu"
    apply([apply_staged_writes])
    register_kernels(
        {
            f"{gpu}.buffer_utils._apply_write_kernel": _apply_write,
            f"{gpu}.sample.logprob.compute_token_logprobs": _token_logprobs,
            f"{gpu}.sample.logprob._ranks_kernel": _ranks,
            "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": _top_k_top_p,
        }
    )
    # The rest know nothing of draft tokens, pipeline stages or recurrent states.
    model, stages = vllm_config.model_config, vllm_config.parallel_config.pipeline_parallel_size
    if vllm_config.speculative_config or stages > 1 or model.is_hybrid or model.is_attention_free:
        return
    apply([gather_block_tables, compute_slot_mappings])
    register_kernels(
        {
            f"{gpu}.input_batch.prepare_prefill_inputs": _prepare_prefill_inputs,
            f"{gpu}.input_batch.prepare_pos_seq_lens": _prepare_positions,
            f"{gpu}.input_batch.combine_sampled_and_draft_tokens": _insert_sampled_tokens,
            f"{gpu}.input_batch.get_num_sampled_and_rejected": _count_sampled,
            f"{gpu}.input_batch.post_update": _post_update,
            f"{gpu}.sample.gumbel.apply_temperature": _apply_temperature,
            f"{gpu}.sample.gumbel.gumbel_sample": _sample,
        }
    )


def _spans(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's index in the runner's state, and its rows in the batch."""
    for request, (start, stop) in zip(requests.tolist(), itertools.pairwise(starts.tolist()), strict=False):
        yield request, start, stop


def _apply_write(
    out: Tensor,
    stride: int,
    rows: Tensor,
    starts: Tensor,
    values: Tensor,
    ends: Tensor,
    *_: object,
    **__: object,
) -> None:
    flat, bounds = out.view(-1), itertools.pairwise([0, *ends.tolist()])
    for row, start, (low, high) in zip(rows.tolist(), starts.tolist(), bounds, strict=True):
        flat[row * stride + start :][: high - low] = values[low:high]


def _prepare_prefill_inputs(
    input_ids: Tensor,
    lookahead: Tensor,
    requests: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    """`lookahead` is for drafters."""
    done, prompts = computed.numpy(), prompt_lengths.numpy()
    for request, start, stop in _spans(requests, starts):
        if done[request] < prompts[request]:
            input_ids[start:stop] = tokens[request, done[request] :][: stop - start]


def _prepare_positions(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    done, places, lengths = computed.numpy(), positions.numpy(), seq_lens.numpy()
    lengths[:] = 0
    for i, (request, start, stop) in enumerate(_spans(requests, starts)):
        lengths[i] = done[request] + stop - start
        places[start:stop] = np.arange(done[request], lengths[i])


def _insert_sampled_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prompt_lengths: Tensor,
    *_: object,
) -> Tensor:
    batch = requests.numpy()
    last_rows = starts.numpy()[1 : len(batch) + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[: len(batch)] > prompt_lengths.numpy()[batch]
    input_ids.numpy()[last_rows[decoding]] = last_sampled.numpy()[batch[decoding], 0]
    return torch.from_numpy(last_rows)


def _count_sampled(
    sampled: Tensor, seq_lens: Tensor, _: Tensor, requests: Tensor, prompt_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    sampled.numpy()[seq_lens.numpy()[: len(requests)] < prompt_lengths.numpy()[requests.numpy()]] = 0
    return sampled, torch.zeros_like(sampled)


def _post_update(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    output_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor,
    all_tokens: Tensor,
    total_lengths: Tensor,
    *_: object,
    **__: object,
) -> None:
    done, last, tokens, totals = (t.numpy() for t in (computed, last_sampled, all_tokens, total_lengths))
    for (request, start, stop), (token,), count in zip(
        _spans(requests, starts), sampled.tolist(), sampled_counts.tolist(), strict=True
    ):
        done[request] += stop - start
        if count:
            last[request] = token
            tokens[request, totals[request] : totals[request] + 1] = token
            totals[request] += 1
            if output_counts is not None:  # for penalties
                output_counts.numpy()[request, token] += 1


def _apply_temperature(logits: Tensor, requests: Tensor, temperatures: Tensor) -> None:
    chosen = temperatures[requests]
    logits /= torch.where(chosen > 0, chosen, 1.0)[:, None]


def _sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    apply_temperature: bool,
    **_: object,
) -> Tensor:
    """The noise depends on a request's seed and position alone, so not on the batch that it is in."""
    scores = logits.float().numpy()
    tokens = scores.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if (temperature := temperatures.numpy()[request]) > 0:
            rng = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])])
            tokens[row] = (
                scores[row] / (temperature if apply_temperature else 1) + rng.gumbel(size=scores.shape[1])
            ).argmax()
    return torch.from_numpy(tokens)


def _token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


def _ranks(ranks: Tensor, logits: Tensor, stride: int, token_ids: Tensor, *_: object, **__: object) -> None:
    ranks.copy_((logits >= logits.gather(-1, token_ids.long()[:, None])).sum(-1))


def _top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **_: object) -> Tensor:
    """This kernel fails in the interpreter."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return logits if k is None and p is None else apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)


@patch(f"{_TABLES}.apply_staged_writes", _RAW_POINTERS)
def apply_staged_writes(original: object) -> Callable[..., None]:
    def apply_writes(tables: BlockTables) -> None:
        for table in tables.block_tables:
            table.apply_write()
        tables.num_blocks.copy_to_uva()

    return apply_writes


@patch(f"{_TABLES}.gather_block_tables", _RAW_POINTERS)
def gather_block_tables(original: object) -> Method:
    def gather(
        tables: BlockTables, requests: Tensor, num_reqs_padded: int, num_computed_tokens: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Blocks that have left a sliding window stay listed: our attention never reads them."""
        for source, batch in zip(tables.block_tables, tables.input_block_tables, strict=True):
            batch.numpy()[: len(requests)] = source.gpu.numpy()[requests.numpy()]
            batch.numpy()[len(requests) : num_reqs_padded] = 0
        return tuple(batch[:num_reqs_padded] for batch in tables.input_block_tables)

    return gather


@patch(f"{_TABLES}.compute_slot_mappings", _RAW_POINTERS)
def compute_slot_mappings(original: object) -> Callable[..., Tensor]:
    def compute(
        tables: BlockTables, requests: Tensor, starts: Tensor, positions: Tensor, num_tokens_padded: int
    ) -> Tensor:
        places = positions.numpy()
        for source, size, slots in zip(
            tables.block_tables, tables.block_sizes, tables.slot_mappings.numpy(), strict=True
        ):
            slots[:num_tokens_padded], blocks = PAD_SLOT_ID, source.gpu.numpy()
            for request, start, stop in _spans(requests, starts):
                slots[start:stop] = (
                    blocks[request, places[start:stop] // size] * size + places[start:stop] % size
                )
        return tables.slot_mappings[:, :num_tokens_padded]

    return compute
