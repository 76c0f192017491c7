"""Attention with a cap on its scores, on FlexAttention."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.family import Mask, to_device
from lightron_core.api.kernels import compiled


class Flex:
    def __init__(self, compile_with: Callable[..., Any] = compiled) -> None:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        self._make_blocks = compile_with(create_block_mask, "FlexAttention's block mask")
        self._attend_for = cache(partial(compile_with, flex_attention, "FlexAttention"))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        from torch.nn.attention.flex_attention import AuxRequest

        cap = mask.cap or 0.0
        # Only rows and lengths vary among the graphs of one variant, so they stay few.
        attend = self._attend_for((q.shape[2:], v.shape[2:], cap, torch.is_grad_enabled()))
        out, aux = attend(
            *(x.transpose(1, 2) for x in (q, k, v)),
            score_mod=lambda score, row, head, query, key: cap * torch.tanh(score / cap),
            block_mask=self._blocks(mask, q.device),
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        return out.transpose(1, 2).contiguous(), aux.lse.mT.contiguous()

    def backward(
        self,
        gradient: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        mask: Mask,
    ) -> tuple[Tensor, ...]:
        """Its backward pass takes no merged result, so these keys' own is made again."""
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            own_out, own_lse = self.forward(inputs[0], inputs[1], inputs[2], mask)
        share = (own_lse.detach() - lse).exp().nan_to_num(0.0)  # of these keys in the softmax
        lse_gradient = share * (gradient * (own_out.detach().to(lse.dtype) - out)).sum(-1)
        out_gradient = (share.unsqueeze(-1) * gradient).to(q.dtype)
        return torch.autograd.grad([own_out, own_lse], inputs, [out_gradient, lse_gradient])

    def _blocks(self, mask: Mask, device: torch.device) -> Any:
        def make() -> Any:
            first, stop = (to_device(torch.from_numpy(x), device) for x in mask.visible())

            def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                return (key >= first[row, query]) & (key < stop[row, query])

            sizes = len(first), None, first.shape[1], len(mask.keys.index)
            return self._make_blocks(sees, *sizes, device=device)

        return mask.queries.remember(("blocks", mask.keys, mask.window), make)
