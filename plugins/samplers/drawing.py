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
_LN_2 = math.log(2)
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
    vocab, temperature = logits.shape[1], options.temperature or 1
    # A CPU makes all its passes over a few rows while they are in its cache.
    height = max(1, _CACHED // vocab) if logits.is_cpu else len(logits)
    parts = zip(*(_distribution(part, options) for part in logits.split(height)), strict=True)
    index = to_device(torch.tensor(rows), logits.device)
    normalisers, entropies, floors, blocks = (torch.cat(each)[index] for each in parts)
    if options.temperature:
        noise = to_device(_gumbel_noise(seeds, positions, _BLOCK + blocks.shape[1]), logits.device)
        block = (blocks.log() + noise[:, _BLOCK:]).argmax(1, keepdim=True)
        candidates = block * _BLOCK + torch.arange(_BLOCK, device=logits.device)
        own = logits[index[:, None], candidates.clamp(max=vocab - 1)]
        own = own.masked_fill((candidates >= vocab) | (own < floors), -math.inf)
        within = (own.double() / temperature + noise[:, :_BLOCK]).argmax(1, keepdim=True)
        tokens = block * _BLOCK + within
    else:
        tokens = logits.argmax(1, keepdim=True)[index]
    logprobs = logits[index[:, None], tokens] / temperature - normalisers
    return torch.cat([each.double() for each in (tokens, logprobs, entropies)], 1).cpu()


def _distribution(logits: Tensor, options: SamplingOptions) -> tuple[Tensor, ...]:
    """Each row's log-sum-exp, entropy, lowest logit that may be drawn, and blocks' odds."""
    temperature, peaks = options.temperature or 1, logits.amax(1, keepdim=True)
    # A CPU is slow on subnormal numbers, and no draw ever meets a token this unlikely.
    bits = (logits - peaks).div_(temperature * _LN_2).clamp_(min=-90)
    odds = bits.exp2()  # on some CPUs, several times as fast as `exp`
    totals = odds.sum(1, keepdim=True)
    entropies = totals.log() - _LN_2 * bits.mul_(odds).sum(1, keepdim=True) / totals
    floors = torch.full_like(peaks, -math.inf)
    if options.top_k or (options.top_p or 1) < 1:
        floors = _floors(logits, odds / totals, options)
        odds.masked_fill_(logits < floors, 0)
    if missing := -odds.shape[1] % _BLOCK:
        odds = F.pad(odds, (0, missing))
    blocks = odds.unflatten(1, (-1, _BLOCK)).sum(2)
    return peaks / temperature + totals.log(), entropies, floors, blocks


def _floors(logits: Tensor, probabilities: Tensor, options: SamplingOptions) -> Tensor:
    """`top_k` and `top_p` both go by the uncut distribution, and both keep tokens that tie."""
    vocab = logits.shape[1]
    highest, tokens = logits.topk(min(options.top_k or vocab, vocab))
    if (top_p := options.top_p or 1) < 1:
        likeliest = probabilities.gather(1, tokens)
        highest = highest.masked_fill(likeliest.cumsum(1) - likeliest >= top_p, math.inf)
    return highest.amin(1, keepdim=True)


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
