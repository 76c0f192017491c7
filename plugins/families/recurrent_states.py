"""The convolution and the recurrence in sampling, where they go on from each slot's state."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.api.family import PromptPass, TokenPass, at_least_fp32
from lightron_core.api.parallel import Places
from lightron_plugins.families.scans import scan_with_writes


def keep_last_inputs(owner: Hashable, x: Tensor, taps: Tensor, sampling: PromptPass) -> None:
    """A convolution's state is its inputs at the latest tokens, and zeros before a prompt."""
    lags = len(taps) - 1
    kept = sampling.states.fixed(owner, (lags, *x.shape[2:]), x)
    for prompt in sampling.prompts:
        own = x[0, prompt.columns]
        kept[prompt.slot] = F.pad(own, (0, 0, 0, 0, lags, 0))[len(own) :]


def convolve_one_token(owner: Hashable, x: Tensor, taps: Tensor, sampling: TokenPass) -> Tensor:
    """`x` is [1, slots, groups, width], and `taps` [taps, groups, width]."""
    slots = len(sampling.positions)
    kept = sampling.states.fixed(owner, (len(taps) - 1, *x.shape[2:]), x)[:slots]
    window = torch.cat([kept, x[0, :slots, None]], 1)
    kept.copy_(window[:, 1:])
    return sampling.padded((window * taps).sum(1), x)


def scan_and_keep(
    owner: Hashable,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    places: Places,
    log_beta: Tensor | None = None,
) -> Tensor:
    """`scan`, with states of [groups, heads, key width, value width]."""
    sampling, exact = places.sampling, at_least_fp32(v.dtype)
    shape = *v.shape[2:4], k.shape[-1], v.shape[-1]
    kept = sampling.states.fixed(owner, shape, v.new_empty(0, dtype=exact))
    if isinstance(sampling, TokenPass):
        slots = len(sampling.positions)
        inputs = (
            x if x is None else x[0, :slots].to(exact) for x in (q, k, v, log_decay, log_beta)
        )
        return sampling.padded(_one_token(kept[:slots], *inputs).to(v.dtype), v)
    out, written = scan_with_writes(q, k, v, log_decay, places, log_beta)
    for columns, slot in sampling.prompts:
        decays = log_decay[0, columns].to(exact)
        log_left = decays.flip(0).cumsum(0).flip(0) - decays  # of each write, at the prompt's end
        log_left += 0 if log_beta is None else log_beta[0, columns]
        left = written[0, columns] * log_left.exp().unsqueeze(-1)
        kept[slot] = torch.einsum("tgk,tghv->ghkv", k[0, columns].to(exact), left)
    return out


def _one_token(state: Tensor, *inputs: Tensor | None) -> Tensor:
    """The recurrence as scans.py's docstring has it. It changes `state`."""
    q, k, v, log_decay, log_beta = inputs
    assert q is not None and k is not None and v is not None and log_decay is not None
    q, k, v = q[:, :, None, None], k[:, :, None, None], v.unsqueeze(-2)
    state *= log_decay.exp()[..., None, None]
    if log_beta is not None:
        v = (v - k @ state) * log_beta.exp()[..., None, None]
    state.addcmul_(k.mT, v)
    return (q @ state).squeeze(-2)
