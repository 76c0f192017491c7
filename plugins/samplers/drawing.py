"""Draws tokens by Gumbel-max: the likeliest once noise is added to each logit.

The noise is a hash of (the answer's seed, the position, the token), so a draw depends on neither
the layout nor the batch. Hashing for a whole vocabulary would cost as much as a small model's
layers. So a block of tokens is drawn first, by its summed probability, and then a token within it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightron_core.api.family import at_least_fp32, to_device
from lightron_core.api.sampling import SamplingOptions

_BLOCK = 256
_CACHED = 1 << 18  # numbers


def draw(
    logits: Tensor,
    rows: Sequence[int],
    seeds: Sequence[int],
    positions: Sequence[int],
    options: SamplingOptions,
) -> Tensor:
    """One draw from each of the `rows` of `logits`, as [draws, (token, log-probability, entropy)].

    The result is on the host, in fp64.
    """
    logits = logits.to(at_least_fp32(logits.dtype))
    temperature = options.temperature or 1
    probabilities = logits.new_empty(len(logits), math.ceil(logits.shape[1] / _BLOCK) * _BLOCK)
    # A CPU makes all its passes over a few rows while they are in its cache.
    height = max(1, _CACHED // logits.shape[1]) if logits.is_cpu else len(logits)
    parts = zip(logits.split(height), probabilities.split(height), strict=True)
    normalisers, entropies = torch.cat([_softmax(*part, temperature) for part in parts]).unbind(1)
    index = to_device(torch.tensor(rows), logits.device)
    if options.temperature:
        tokens = _by_gumbel_max(_cut(probabilities, options), index, seeds, positions)
        tokens = tokens.clamp(max=logits.shape[1] - 1)  # for logits that are not finite
    else:
        tokens = logits.argmax(1)[index]
    columns = tokens, logits[index, tokens] / temperature - normalisers[index], entropies[index]
    return torch.stack([column.double() for column in columns], 1).cpu()


def _softmax(logits: Tensor, out: Tensor, temperature: float) -> Tensor:
    """Fills `out`, which is padded to whole blocks. Returns [rows, (log-sum-exp, entropy)]."""
    vocab, peaks = logits.shape[1], logits.amax(1, keepdim=True)
    # A CPU is slow on subnormal numbers, and no draw ever meets a token this unlikely.
    shifted = (logits - peaks).div_(temperature).clamp_(min=-60)
    out[:, vocab:] = 0
    odds = torch.exp(shifted, out=out[:, :vocab])
    totals = odds.sum(1, keepdim=True)
    entropies = totals.log() - shifted.mul_(odds.div_(totals)).sum(1, keepdim=True)
    return torch.cat([peaks / temperature + totals.log(), entropies], 1)


def _cut(probabilities: Tensor, options: SamplingOptions) -> Tensor:
    """0 outside `top_k` and `top_p`. Both go by the uncut distribution."""
    vocab, top_p = probabilities.shape[1], options.top_p or 1
    if (top_k := min(options.top_k or vocab, vocab)) == vocab and top_p == 1:
        return probabilities
    likeliest, tokens = probabilities.topk(top_k)
    before = likeliest.cumsum(1) - likeliest
    if top_p < 1:
        likeliest = likeliest.masked_fill(before >= top_p, 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, likeliest)


def _by_gumbel_max(
    probabilities: Tensor, rows: Tensor, seeds: Sequence[int], positions: Sequence[int]
) -> Tensor:
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    noise = to_device(_gumbel_noise(seeds, positions, _BLOCK + blocks.shape[1]), rows.device)
    block = (blocks.sum(2)[rows].log() + noise[:, _BLOCK:]).argmax(1)
    within = (blocks[rows, block].log() + noise[:, :_BLOCK]).argmax(1)
    return block * _BLOCK + within


def _gumbel_noise(seeds: Sequence[int], positions: Sequence[int], count: int) -> Tensor:
    keys = _mixed(np.array(seeds, np.uint64) ^ _mixed(np.array(positions, np.uint64)))
    bits = _mixed(keys[:, None] ^ _mixed(np.arange(count, dtype=np.uint64)))
    uniform = ((bits >> 12) + 0.5) * math.ldexp(1, -52)
    return torch.from_numpy(-np.log(-np.log(uniform)))


def _mixed(x: np.ndarray) -> np.ndarray:
    """One step of SplitMix64 (Steele et al., 2014)."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
