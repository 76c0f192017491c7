"""Attention in tiles of queries, each against only the range of keys that it can see.

That skips other documents, the future and what lies outside a window, and no mask is larger than
a tile. The CPU's fused SDPA kernel computes a tile; dropout, a cap and fp32 on a GPU take plain
matmuls.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightron_core.batches import to_device
from lightron_core.model.attention.mask import Mask, blank_result
from lightron_core.model.precision import at_least_fp32
from lightron_core.torch_private import cpu_attention, cpu_attention_backward

_SHORT_ROW = 1024


@dataclass
class _Tile:
    queries: tuple[slice, slice]  # rows and columns
    keys: tuple[slice, slice]
    first: np.ndarray  # each query's range of keys, from the tile's first key
    stop: np.ndarray
    keeps_bias: bool
    _bias: Tensor | None = None

    def bias(self, like: Tensor) -> Tensor | None:
        """0 where a query sees a key and -inf elsewhere, or None if all see all."""
        width = self.keys[1].stop - self.keys[1].start
        if self._bias is not None or (self.stop - self.first == width).all():
            return self._bias
        columns = torch.arange(width, device=like.device)
        first, stop = (
            to_device(torch.tensor(x[:, None]), like.device) for x in (self.first, self.stop)
        )
        hidden = (columns < first) | (columns >= stop)
        bias = like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        self._bias = bias if self.keeps_bias else None
        return bias


def _tiles(mask: Mask) -> list[_Tile]:
    def compute() -> list[_Tile]:
        firsts, stops = mask.visible()
        short = len(mask.keys.index) <= _SHORT_ROW
        height = 64 if short else 256
        alike = (firsts == firsts[0]).all() and (stops == stops[0]).all()  # one call for all rows
        tiles = []
        for row in range(1 if alike else len(firsts)):
            rows = slice(None) if alike else slice(row, row + 1)
            seeing = np.flatnonzero(firsts[row] < stops[row])
            for run in np.split(seeing, np.flatnonzero(np.diff(seeing) > 1) + 1):
                for start in range(0, len(run), height):
                    part = run[start : start + height]
                    first = firsts[row, part]
                    stop = stops[row, part]
                    low, high = int(first.min()), int(stop.max())
                    queries = slice(int(part[0]), int(part[-1]) + 1)
                    keys = slice(low, high)
                    tiles.append(
                        _Tile((rows, queries), (rows, keys), first - low, stop - low, short)
                    )
        return tiles

    return mask.queries.remember(("tiles", mask.keys, mask.window, mask.looks_ahead), compute)


def _heads_first(index: tuple[slice, slice], *tensors: Tensor) -> list[Tensor]:
    return [tensor[index].transpose(1, 2) for tensor in tensors]


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    out, lse = blank_result(q, q.dtype)
    for number, tile in enumerate(_tiles(mask)):
        queries, tile_out, tile_lse = _heads_first(tile.queries, q, out, lse)
        inputs = queries, *_heads_first(tile.keys, k, v)
        if q.is_cpu and not mask.dropout and not mask.cap:
            result = cpu_attention(*inputs, attn_mask=tile.bias(q))
        else:
            result = _plain_forward(inputs, tile.bias(q), mask, number)
        tile_out.copy_(result[0])
        tile_lse.copy_(result[1])
    return out, lse


def backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask
) -> tuple[Tensor, Tensor, Tensor]:
    dq = torch.zeros_like(q)
    dk, dv = (torch.zeros_like(each, dtype=at_least_fp32(q.dtype)) for each in (k, v))
    for number, tile in enumerate(_tiles(mask)):
        tile_gradient, queries, *result = _heads_first(tile.queries, gradient, q, out, lse)
        inputs = queries, *_heads_first(tile.keys, k, v)
        if q.is_cpu and not mask.dropout and not mask.cap:
            parts = cpu_attention_backward(
                tile_gradient, *inputs, *result, 0.0, False, attn_mask=tile.bias(q)
            )
        else:
            parts = _plain_backward(tile_gradient, inputs, result, tile.bias(q), mask, number)
        totals = *_heads_first(tile.queries, dq), *_heads_first(tile.keys, dk, dv)
        for total, part in zip(totals, parts, strict=True):
            total += part
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _grouped(inputs: tuple[Tensor, ...]) -> list[Tensor]:
    """[rows, kv_heads, queries in the group or 1, length, head_dim], in fp32 or better."""
    kv_heads = inputs[1].shape[1]
    return [x.unflatten(1, (kv_heads, -1)).to(at_least_fp32(x.dtype)) for x in inputs]


def _scores(q: Tensor, k: Tensor, cap: float | None) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return cap * torch.tanh(scores / cap) if cap else scores


def _masked(scores: Tensor, bias: Tensor | None) -> Tensor:
    return scores if bias is None else scores + bias


def _kept(like: Tensor, mask: Mask, number: int) -> Tensor | float:
    """Dropout's factors, drawn from the seed so that backward can draw them again."""
    if not mask.dropout:
        return 1.0
    generator = torch.Generator(like.device).manual_seed(mask.seed + number)
    share = 1 - mask.dropout
    return like.new_empty(like.shape).bernoulli_(share, generator=generator) / share


def _plain_forward(
    inputs: tuple[Tensor, ...], bias: Tensor | None, mask: Mask, number: int
) -> tuple[Tensor, Tensor]:
    q, k, v = _grouped(inputs)
    scores = _masked(_scores(q, k, mask.cap), bias)
    out = (scores.softmax(-1) * _kept(scores, mask, number)) @ v
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(1, 2)


def _plain_backward(
    gradient: Tensor,
    inputs: tuple[Tensor, ...],
    result: list[Tensor],
    bias: Tensor | None,
    mask: Mask,
    number: int,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, gradient, out, lse = _grouped((*inputs, gradient, *result))
    scores = _scores(q, k, mask.cap)
    weights = (_masked(scores, bias) - lse.unsqueeze(-1)).exp()
    kept = _kept(weights, mask, number)
    pull = (gradient * out).sum(-1, keepdim=True)
    score_gradient = weights * (gradient @ v.mT * kept - pull) / math.sqrt(q.shape[-1])
    if mask.cap:
        score_gradient *= 1 - (scores / mask.cap).square()
    dq = score_gradient @ k
    dk = score_gradient.mT @ q
    dv = (weights * kept).mT @ gradient
    return dq.flatten(1, 2), dk.sum(2), dv.sum(2)
