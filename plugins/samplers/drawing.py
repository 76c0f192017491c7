"""Draws tokens by Gumbel-max: the likeliest once noise is added to each logit.

The noise is a hash of (the answer's seed, the position, the token), so a draw depends on neither
the layout nor the batch. Hashing for a whole vocabulary would cost as much as a small model's
layers. So a block of tokens is drawn first, by its summed probability, and then a token within it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.api.family import at_least_fp32, to_device
from lightron_core.api.sampling import SamplingOptions

_BLOCK = 256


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
    if options.temperature not in (0, 1):
        logits = logits / options.temperature
    logprobs = logits.log_softmax(1)
    probabilities = logprobs.exp()
    entropies = -torch.linalg.vecdot(probabilities, logprobs.clamp(min=-1e4))
    index = to_device(torch.tensor(rows), logits.device)
    if options.temperature:
        tokens = _by_gumbel_max(_cut(probabilities, options), index, seeds, positions)
    else:
        tokens = logits.argmax(1)[index]
    columns = tokens, logprobs[index, tokens], entropies[index]
    return torch.stack([column.double() for column in columns], 1).cpu()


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
    vocab = probabilities.shape[1]
    if missing := -vocab % _BLOCK:
        probabilities = F.pad(probabilities, (0, missing))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    noise = to_device(_gumbel_noise(seeds, positions, _BLOCK + blocks.shape[1]), rows.device)
    block = (blocks.sum(2)[rows].log() + noise[:, _BLOCK:]).argmax(1)
    within = (blocks[rows, block].log() + noise[:, :_BLOCK]).argmax(1)
    return (block * _BLOCK + within).clamp(max=vocab - 1)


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
