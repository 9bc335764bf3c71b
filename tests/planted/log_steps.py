"""Importing this has each data-parallel rank log what it wanted for a step, and what it then ran."""

from pathlib import Path

from vllm.v1.worker.gpu import dp_utils

_agree = dp_utils.sync_cudagraph_and_dp_padding


def _agree_and_log(manager, wanted, tokens, requests, uniform, ranks, rank, *args, **kwargs):
    chosen, state = _agree(manager, wanted, tokens, requests, uniform, ranks, rank, *args, **kwargs)
    with Path(f"steps_{rank}").open("a") as file:
        print(wanted.cg_mode.name, chosen.cg_mode.name, chosen.num_tokens, file=file)
    return chosen, state


dp_utils.sync_cudagraph_and_dp_padding = _agree_and_log


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
