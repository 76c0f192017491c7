"""Attention between any two sets of a row's tokens.

Queries are [rows, length, heads, head_dim]; keys and values may have another length and fewer
heads. The log-sum-exp is [rows, length, heads], and -inf where a query sees no key.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightron_core.model.attention.mask import Mask, merge_sinks, sinks_gradient
from lightron_core.model.attention.table import kernels_for


def attend_forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp, without autograd and without the mask's sinks."""
    return kernels_for(q, mask).forward(q, k, v, mask)


def attend_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. If the keys are one block of many, give the merged result."""
    return kernels_for(q, mask).backward(gradient.contiguous(), q, k, v, out, lse, mask)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, mask: Mask) -> Tensor:
        out, lse = attend_forward(q, k, v, mask)
        merge_sinks(out, lse, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.mask = replace(mask, sinks=None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        gradients = attend_backward(gradient, q, k, v, out, lse, ctx.mask)
        return *gradients, sinks_gradient(gradient, out, lse, sinks), None


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """The default kernel."""
    return _Attend.apply(q, k, v, mask.sinks, mask)
