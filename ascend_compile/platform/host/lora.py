"""LoRA on the host. Each token's adapter is read from a tensor, so one graph serves every mix of adapters."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class HostPunica(PunicaWrapperCPU):
    """Applies each token's adapter with plain torch ops."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # Padded rows read these too.
        self._token_lora_indices.fill_(-1)
        self._embeddings_indices.zero_()

    def add_shrink(
        self, y: Sequence[Tensor], x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float, **_: object
    ) -> None:
        for i, adapters in enumerate(lora_a_stacked):
            y[i].add_(self._by_adapter(x, adapters), alpha=scale)

    def add_expand(
        self,
        y: Tensor,
        x: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: object,
    ) -> None:
        for i, adapters in enumerate(lora_b_stacked):
            columns = y.view(-1, y.shape[-1])[:, offset_start : offset_start + output_slices[i]]
            (columns.add_ if add_inputs else columns.copy_)(self._by_adapter(x[i], adapters))
            offset_start += output_slices[i]

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **_: object
    ) -> None:
        self.add_expand(y, [x], [lora_b_stacked], [y.shape[-1]], add_inputs=add_inputs)

    def _by_adapter(self, x: Tensor, adapters: Tensor) -> Tensor:
        """Each row times its own adapter's matrix, and zeros for a row with none."""
        x = x.view(-1, x.shape[-1]).to(adapters.dtype)
        chosen = self._token_lora_indices.narrow(0, 0, x.shape[0])[:, None]
        result = x.new_zeros(x.shape[0], adapters.shape[-2])
        for i in range(adapters.shape[0]):
            result = torch.where(chosen == i, F.linear(x, adapters[i, 0]), result)
        return result
