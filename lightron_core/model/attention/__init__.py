"""Attention between any two sets of a row's tokens.

Queries are [rows, length, heads, head_dim]; keys and values may have another length and fewer
heads. The log-sum-exp is [rows, length, heads], and -inf where a query sees no key.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightron_core.batches import to_device
from lightron_core.model.attention.mask import Mask, merge_result, merge_sinks, sinks_gradient
from lightron_core.model.attention.table import kernels_for


def attend_forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp, without autograd and without the mask's sinks."""
    kernels = kernels_for(q, mask)
    out, lse = kernels.forward(q, k, v, mask)
    for columns, keys, part in mask.of_borrowed():
        at = to_device(columns, q.device)
        merged = out[:, at].to(lse.dtype), lse[:, at]
        merge_result(*merged, *kernels.forward(q[:, at], k[:, keys], v[:, keys], part))
        out[:, at], lse[:, at] = merged[0].to(out.dtype), merged[1]
    return out, lse


def attend_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. If the keys are one block of many, give the merged result."""
    kernels = kernels_for(q, mask)
    dq, dk, dv = kernels.backward(gradient.contiguous(), q, k, v, out, lse, mask)
    for columns, keys, part in mask.of_borrowed():
        at = to_device(columns, q.device)
        inputs = gradient[:, at], q[:, at], k[:, keys], v[:, keys], out[:, at], lse[:, at]
        parts = kernels.backward(*inputs, part)
        dq[:, at] += parts[0]
        dk[:, keys] += parts[1]
        dv[:, keys] += parts[2]
    return dq, dk, dv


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
