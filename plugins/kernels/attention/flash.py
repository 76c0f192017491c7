"""Attention on CUDA's flash kernels, which take no mask but a causal band.

Tokens that attend to each other go through one variable-length call. Against other keys they are
taken apart into pairs of runs of consecutive tokens, since between two runs the mask is a band.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightron_core.api.family import PADDING, Mask, blank_result, merge_result, to_device
from lightron_core.api.parallel import Places
from lightron_plugins.kernels.torch_private import flash_backward, flash_forward


class _Band(NamedTuple):
    """The kernel's mask, which is aligned at the last query and the last key."""

    queries: Any  # indices into [rows, length]
    keys: Any
    causal: bool
    reach: int | None  # keys before the diagonal that a query sees

    @property
    def window(self) -> dict[str, int]:
        if self.reach is None:
            return {}
        return {"window_size_left": self.reach, "window_size_right": 0 if self.causal else -1}


class _Run(NamedTuple):
    column: int
    first: int  # indices in the row
    last: int

    def part(self, row: int, first: int, last: int) -> tuple[slice, slice]:
        shift = self.column - self.first
        return slice(row, row + 1), slice(first + shift, last + shift + 1)


def _runs(places: Places, row: int) -> dict[int, list[_Run]]:
    index = places.index
    document = places.document[row]
    breaks = np.flatnonzero((np.diff(index) != 1) | (np.diff(document) != 0)) + 1
    runs: dict[int, list[_Run]] = {}
    for start, stop in pairwise([0, *breaks.tolist(), len(index)]):
        if document[start] != PADDING:
            run = _Run(start, int(index[start]), int(index[stop - 1]))
            runs.setdefault(int(document[start]), []).append(run)
    return runs


def _bands_between(row: int, q: _Run, k: _Run, window: int | None) -> Iterator[_Band]:
    reach = q.last if window is None else window - 1
    all_keys = k.part(row, k.first, k.last)
    # Queries among the keys; then those after, which see all; then those whose window leaves them.
    first = max(q.first, k.first)
    last = min(q.last, k.last)
    if first <= last:
        keys = k.part(row, k.first, last)
        yield _Band(q.part(row, first, last), keys, True, reach if window else None)
    first = max(q.first, k.last + 1)
    last = min(q.last, k.first + reach)
    if first <= last:
        yield _Band(q.part(row, first, last), all_keys, False, None)
    first = max(first, k.first + reach + 1)
    last = min(q.last, k.last + reach)
    if first <= last:
        yield _Band(q.part(row, first, last), all_keys, False, k.last + reach - last)


def _bands(mask: Mask) -> list[_Band]:
    def compute() -> Iterator[_Band]:
        for row in range(len(mask.queries.document)):
            key_runs = _runs(mask.keys, row)
            for document, query_runs in _runs(mask.queries, row).items():
                for q, k in product(query_runs, key_runs.get(document, [])):
                    yield from _bands_between(row, q, k, mask.window)

    return mask.queries.remember(("bands", mask.keys, mask.window), lambda: list(compute()))


def _documents(mask: Mask, device: torch.device) -> tuple[Tensor, Tensor, int, int] | None:
    """The variable-length call's borders and longest lengths, if it can stand for `mask`."""
    places = mask.queries

    def compute() -> tuple[Tensor, Tensor, int, int]:
        # Padding forms documents of its own, whose finite outputs nothing reads.
        starts = np.flatnonzero(np.diff(places.document, prepend=PADDING - 1))
        borders = np.append(starts, places.document.size)
        on_device = to_device(torch.tensor(borders, dtype=torch.int32), device)
        longest = int(np.diff(borders).max())
        return on_device, on_device, longest, longest

    # The kernel counts a window in columns, so with one no token may be missing.
    consecutive = places.index[-1] - places.index[0] == len(places.index) - 1
    if np.array_equal(mask.keys.index, places.index) and (consecutive or not mask.window):
        return places.remember("documents", compute)
    return None


def _call_forward(
    kernel: Any, band: _Band, lengths: tuple[Any, ...], *qkv: Tensor
) -> tuple[Tensor, Tensor]:
    call = kernel or flash_forward
    out, lse, *_ = call(*qkv, *lengths, 0.0, band.causal, False, **band.window)
    return out, lse.mT


def _call_backward(
    kernel: Any, band: _Band, lengths: tuple[Any, ...], *tensors: Tensor
) -> list[Tensor]:
    *rest, lse = tensors
    no_dropout_state = torch.empty(2, dtype=torch.uint64, device=lse.device)
    return (kernel or flash_backward)(
        *rest, lse.mT.contiguous(), *lengths, 0.0, band.causal,
        no_dropout_state, no_dropout_state, **band.window,
    )  # fmt: skip


def _whole(mask: Mask) -> _Band:
    return _Band(None, None, causal=True, reach=mask.window - 1 if mask.window else None)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, kernel: Any = None
) -> tuple[Tensor, Tensor]:
    """`kernel` stands in for torch's operator, and takes the same arguments."""
    if lengths := _documents(mask, q.device):
        out, lse = _call_forward(
            kernel, _whole(mask), lengths, *(x.flatten(0, 1) for x in (q, k, v))
        )
        return out.view(q.shape), lse.unflatten(0, q.shape[:2])
    out, lse = blank_result(q)
    for band in _bands(mask):
        qkv = q[band.queries], k[band.keys], v[band.keys]
        result = _call_forward(kernel, band, (None, None, qkv[0].shape[1], qkv[1].shape[1]), *qkv)
        merge_result(out[band.queries], lse[band.queries], *result)
    return out.to(q.dtype), lse


def backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask,
    kernel: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if lengths := _documents(mask, q.device):
        flat = (x.flatten(0, 1) for x in (gradient, q, k, v, out, lse))
        dq, dk, dv = _call_backward(kernel, _whole(mask), lengths, *flat)
        return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)
    dq, dk, dv = (torch.zeros_like(x, dtype=lse.dtype) for x in (q, k, v))
    for band in _bands(mask):
        at = band.queries
        tensors = gradient[at], q[at], k[band.keys], v[band.keys], out[at], lse[at]
        sizes = None, None, tensors[1].shape[1], tensors[2].shape[1]
        parts = _call_backward(kernel, band, sizes, *tensors)
        for total, part in zip((dq[at], dk[band.keys], dv[band.keys]), parts, strict=True):
            total += part
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)
