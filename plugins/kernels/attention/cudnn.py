"""Attention on cuDNN, for long rows that are each one document. Other rows take flash.py.

cuDNN builds a plan for each length, and torch does not use it for lengths that vary.
"""

import numpy as np
import torch
from torch import Tensor

from lightron_core.api.family import Mask
from lightron_plugins.kernels.attention import flash
from lightron_plugins.kernels.torch_private import cudnn_backward, cudnn_forward

_LENGTH_STEP = 256


def _is_plainly_causal(mask: Mask) -> bool:
    places = mask.queries
    is_whole = len(places.index) % _LENGTH_STEP == 0 and not places.document.any()
    return is_whole and not mask.window and np.array_equal(places.index, mask.keys.index)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    if not _is_plainly_causal(mask):
        return flash.forward(q, k, v, mask)
    out, lse, *_ = cudnn_forward(*(x.transpose(1, 2) for x in (q, k, v)), None, True, 0.0, True)
    return out.transpose(1, 2).contiguous(), lse.reshape(out.shape[:3]).mT


def backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
) -> tuple[Tensor, ...]:
    if not _is_plainly_causal(mask):
        return flash.backward(gradient, q, k, v, out, lse, mask)
    heads_first = [x.transpose(1, 2) for x in (gradient, q, k, v, out)]
    no_dropout_state = lse.new_zeros((), dtype=torch.long)
    length = q.shape[1]
    gradients = cudnn_backward(
        *heads_first, lse.mT.contiguous().unsqueeze(-1), no_dropout_state, no_dropout_state,
        None, None, None, length, length, 0.0, True,
    )  # fmt: skip
    return tuple(each.transpose(1, 2) for each in gradients)
