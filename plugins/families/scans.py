"""What hybrids put in attention's place: a short convolution, and a linear recurrence.

Both start afresh at each document. The recurrence keeps a state S [key width, value width]:

    S = decay * S + k (x) v        Mamba-2
    S = decay * S + k (x) beta * (v - decay * k S)        the gated delta rule
    output = q S

It runs in chunks. Within one, the outputs are a few matrix products, as in attention; only the
state passes from chunk to chunk. So time and memory are linear in the length.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core import Init, Places, at_least_fp32, declare

_CHUNK = 64


def _on_device(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


class Taps(nn.Module):
    """A depthwise convolution over one kind of channel, of which each group has `width`."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, groups: int, width: int, taps: int, init: Init, bias: bool = False) -> None:
        super().__init__()
        channels, self._width = ("groups", groups * width), width
        declare(self, "weight", [channels, ("one", 1), ("taps", taps)], init)
        if bias:
            declare(self, "bias", [channels], Init())
        else:
            self.bias = None

    def forward(self, x: Tensor, places: Places, groups: range) -> Tensor:
        """`x` is [rows, length, groups, width]."""
        weight = part_of(self.weight.squeeze(1), self._width, groups).to(x.dtype)
        y = _Convolve.apply(x, weight.movedim(-1, 0).contiguous(), places)
        return y if self.bias is None else y + part_of(self.bias, self._width, groups).to(x.dtype)


def part_of(parameter: Tensor, width: int, groups: range) -> Tensor:
    """[all groups * width, ...] as [some groups, width, ...]."""
    return parameter.unflatten(0, (-1, width))[groups.start : groups.stop]


def _too_early(places: Places, lag: int, like: Tensor) -> tuple[Tensor, ...]:
    """The rows and columns at which a token `lag` places back exists, but is another document's."""

    def find() -> tuple[Tensor, ...]:
        crosses = (places.index - places.document < lag) & (places.index >= lag)
        return tuple(_on_device(each, like) for each in crosses.nonzero())

    return places.remember(("too early", lag), find)


class _Convolve(torch.autograd.Function):
    """Adds shifted copies, and keeps the few tokens at which a copy would cross a border."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, places: Places) -> Tensor:
        y = x * taps[-1]
        for lag in range(1, min(len(taps), x.shape[1])):
            kept = y[borders := _too_early(places, lag, x)]
            y[:, lag:].addcmul_(x[:, :-lag], taps[-1 - lag])
            y[borders] = kept
        ctx.save_for_backward(x, taps)
        ctx.places = places
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps = ctx.saved_tensors
        x_gradient, taps_gradient = gradient * taps[-1], torch.zeros_like(taps)
        taps_gradient[-1], gradient = (gradient * x).sum((0, 1)), gradient.clone()
        for lag in range(1, min(len(taps), x.shape[1])):
            gradient[_too_early(ctx.places, lag, x)] = 0
            x_gradient[:, :-lag].addcmul_(gradient[:, lag:], taps[-1 - lag])
            taps_gradient[-1 - lag] = (gradient[:, lag:] * x[:, :-lag]).sum((0, 1))
        return x_gradient, taps_gradient, None


def _borders(places: Places, size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each chunk: which earlier tokens a token must not see, and whether it sees no state."""

    def find() -> tuple[Tensor, Tensor]:
        rows, length = places.document.shape
        padded = np.pad(places.document, [(0, 0), (0, -length % size)], constant_values=-1)
        document = padded.reshape(rows, -1, 1, 1, size).swapaxes(0, 1)
        hidden = (document[..., None] != document[..., None, :]) | ~np.tri(size, dtype=bool)
        is_new = document >= size * np.arange(len(document)).reshape(-1, 1, 1, 1, 1)
        return _on_device(hidden, like), _on_device(is_new, like)

    return places.remember(("chunks", size), find)


def _decay(logs: Tensor, hidden: Tensor) -> Tensor:
    """What is far below rounding becomes 0, since a CPU is slow on subnormal numbers."""
    negligible = logs < 1.5 * math.log(torch.finfo(logs.dtype).eps)
    return logs.masked_fill(hidden | negligible, -math.inf).exp()


def scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, places: Places, beta: Tensor | None = None
) -> Tensor:
    """The recurrence's outputs, shaped like `v`. With `beta` it is the delta rule.

    `q` and `k` are [rows, length, groups, width]; a group's heads share them. `v` is
    [rows, length, groups, heads, width], and `log_decay` and `beta` lack its last dimension.
    """
    length, dtype = v.shape[1], v.dtype
    size = min(_CHUNK, length)

    def in_chunks(x: Tensor) -> Tensor:  # [chunks, rows, groups, heads, size, width]
        x = F.pad(x, (0, 0) * 3 + (0, -length % size)) if length % size else x
        x = x.unflatten(1, (math.ceil(length / size), size)).permute(1, 0, 3, 4, 2, 5)
        return x.to(at_least_fp32(dtype)).contiguous()

    q, k, v = in_chunks(q.unsqueeze(3)), in_chunks(k.unsqueeze(3)), in_chunks(v)
    hidden, is_new = _borders(places, size, v)
    sums = in_chunks(log_decay.unsqueeze(-1)).cumsum(-2)
    decay = _decay(sums - sums.mT, hidden)  # from token j to token i
    from_state = _decay(sums, is_new.unsqueeze(-1))
    to_state = (k * decay[..., -1, :, None]).mT

    erased = None
    if beta is not None:  # each token's correction depends on those before it in the chunk
        beta, identity = (
            in_chunks(beta.unsqueeze(-1)),
            torch.eye(size, dtype=v.dtype, device=v.device),
        )
        overlap = (k @ k.mT).masked_fill(hidden, 0) * beta  # decay commutes with the inverse
        solved = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True)
        solved = solved * beta.mT
        v, erased = (solved * decay) @ v, ((solved * from_state) @ k).unbind()

    states, written = [v.new_zeros(*v.shape[1:4], k.shape[-1], v.shape[-1])], []
    for n, (values, keys, kept) in enumerate(
        zip(v, to_state, from_state[..., -1:, :], strict=True)
    ):
        written.append(values - erased[n] @ states[n] if erased else values)
        if n + 1 < len(v):
            states.append(torch.addcmul(keys @ written[n], kept, states[n]))
    out = ((q @ k.mT) * decay) @ torch.stack(written) + (q * from_state) @ torch.stack(states)
    return out.permute(1, 0, 4, 2, 3, 5).flatten(1, 2)[:, :length].to(dtype)
