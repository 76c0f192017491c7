"""Attention that goes on from stored keys and values. Order does not matter: RoPE is in them."""

import math
from collections.abc import Hashable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.model.attention import attend
from lightron_core.model.attention.mask import Mask
from lightron_core.model.precision import at_least_fp32
from lightron_core.model.states import PromptPass, SamplingPass, TokenPass


def attend_and_keep(
    owner: Hashable, q: Tensor, k: Tensor, v: Tensor, mask: Mask, sampling: SamplingPass
) -> Tensor:
    """If `v` is `k`, as in latent attention, they are stored once."""
    new = [k] if v is k else [k, v]
    stored = [sampling.states.by_token((owner, n), x, mask.window) for n, x in enumerate(new)]
    for tokens, kept in zip(new, stored, strict=True):
        if isinstance(sampling, PromptPass):
            _keep_prompts(tokens[0], kept, sampling)
        else:
            where = mask.queries.remember(("where", kept.shape), partial(_where, kept, sampling))
            kept[: where.shape[0]].scatter_(2, where, tokens[0, : where.shape[0], :, None])
    if isinstance(sampling, PromptPass) or not q.numel():  # a rank may have no heads
        return attend(q, k, v, mask)
    slots = sampling.positions.shape[0]
    keys, values = (each[:slots, :, : sampling.reach] for each in (stored[0], stored[-1]))
    # The query heads of one KV head stand where SDPA has the tokens.
    queries = q[0, :slots].unflatten(1, (k.shape[2], -1))
    columns = keys.shape[2]
    bias = mask.queries.remember(("cached", columns), lambda: _bias(sampling, columns, q))
    if mask.cap or mask.sinks is not None:
        out = _with_extras(queries, keys, values, bias, mask)
    else:
        out = F.scaled_dot_product_attention(queries, keys, values, bias)
    return sampling.padded(out.flatten(1, 2), q)


def _where(kept: Tensor, sampling: TokenPass) -> Tensor:
    """[slots, heads, 1, width]: the column of each slot's new token."""
    _, heads, columns, width = kept.shape
    return (sampling.positions % columns).view(-1, 1, 1, 1).expand(-1, heads, 1, width)


def _keep_prompts(tokens: Tensor, kept: Tensor, sampling: PromptPass) -> None:
    """`tokens` are [length, heads, width]."""
    columns = kept.shape[2]
    for prompt in sampling.prompts:
        own = tokens[prompt.columns]
        latest = own[-columns:].roll(len(own) % columns if len(own) > columns else 0, 0)
        kept[prompt.slot, :, : len(latest)] = latest.transpose(0, 1)


def _bias(sampling: TokenPass, columns: int, like: Tensor) -> Tensor:
    """-inf at the columns that a slot has not filled yet."""
    is_empty = torch.arange(columns, device=like.device) > sampling.positions.view(-1, 1, 1, 1)
    return like.new_zeros(is_empty.shape).masked_fill_(is_empty, -math.inf)


def _with_extras(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, mask: Mask) -> Tensor:
    scores = (queries @ keys.mT).to(at_least_fp32(keys.dtype)) / math.sqrt(keys.shape[-1])
    scores = (mask.cap * torch.tanh(scores / mask.cap) if mask.cap else scores) + bias
    normalisers = scores.logsumexp(-1, keepdim=True)
    if mask.sinks is not None:
        normalisers = normalisers.logaddexp(mask.sinks.view(keys.shape[1], -1, 1))
    return (scores - normalisers).exp().to(values.dtype) @ values
