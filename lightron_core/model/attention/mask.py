"""Who sees whom, and how results over separate sets of keys are joined."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from lightron_core.batches import PADDING, Places
from lightron_core.model.precision import at_least_fp32


@dataclass(frozen=True)
class Mask:
    """A query sees the keys of its own document up to itself, the latest `window` at most.

    If its document borrows a prompt it sees that too, through `of_borrowed`.
    """

    queries: Places
    keys: Places
    window: int | None = None
    dropout: float = 0.0
    seed: int = 0
    cap: float | None = None
    """Scores become cap * tanh(scores / cap)."""
    sinks: Tensor | None = field(default=None, compare=False)
    """[heads]: a score that joins each query's softmax once, and has no value."""
    looks_ahead: bool = False
    """A query sees the keys up to its `sees_until`, as a picture sees itself both ways."""

    def visible(self) -> tuple[np.ndarray, np.ndarray]:
        """Each query's first key and the one after its last, as columns: two [rows, length]."""
        index, document = self.queries.index, self.queries.document
        earliest = np.maximum(document, index - self.window + 1) if self.window else document
        ahead = self.queries.sees_until if self.looks_ahead else None
        latest = index if ahead is None else ahead
        stop = np.searchsorted(self.keys.index, latest, side="right") + np.zeros_like(document)
        return np.where(document == PADDING, stop, np.searchsorted(self.keys.index, earliest)), stop

    @property
    def sees_anything(self) -> bool:
        def compute() -> bool:
            first, stop = self.visible()
            return bool((first < stop).any() or self.of_borrowed())

        return self.queries.remember(("any", self.keys, self.window, self.looks_ahead), compute)

    def of_borrowed(self) -> list[tuple[Tensor, slice, Mask]]:
        """For each borrowed prompt: its queries' columns, its keys', and a mask between those."""
        if self.queries.borrowed is None:
            return []
        parts = self.queries.remember(("borrowed", self.keys, self.window), self._find_borrowed)
        return [(at, keys, Mask(q, k, self.window, cap=self.cap)) for at, keys, q, k in parts]

    def _find_borrowed(self) -> list[tuple[Tensor, slice, Places, Places]]:
        queries, parts = self.queries, []
        assert queries.borrowed is not None
        for start, stop in np.unique(queries.borrowed, axis=0):
            keys = slice(*np.searchsorted(self.keys.index, [start, stop]).tolist())
            if keys.start == keys.stop:
                continue
            at = np.flatnonzero((queries.borrowed == (start, stop)).all(1))
            index = queries.index[at]
            if self.window:  # it counts as if each document came right after the prompt
                index = index - queries.document[0, at] + stop
            lent = self.keys.index[keys]
            q, k = (Places(each, np.full((1, len(each)), start)) for each in (index, lent))
            parts.append((torch.from_numpy(at), keys, q, k))
        return parts

    def with_keys(self, keys: Places) -> Mask:
        """The same queries against other tokens of their rows."""
        return replace(self, keys=keys, seed=self.seed + int(keys.index[0]) * 7_368_787)

    def with_heads(self, heads: range) -> Mask:
        """The mask for some of the query heads."""
        sinks = None if self.sinks is None else self.sinks[heads.start : heads.stop]
        return replace(self, sinks=sinks)

    def uncut(self) -> Mask:
        """The mask as it was before the latest cut of the sequence."""
        assert self.queries.uncut and self.keys.uncut
        return replace(self, queries=self.queries.uncut, keys=self.keys.uncut)


def blank_result(q: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of queries that have seen nothing yet."""
    exact = at_least_fp32(q.dtype)
    out = q.new_zeros(q.shape, dtype=dtype or exact)
    return out, q.new_full(q.shape[:3], -math.inf, dtype=exact)


def merge_result(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Make `out` and `lse`, in place, the result over their own keys and the other's."""
    share = torch.sigmoid(other_lse - lse).nan_to_num(0.0)  # NaN where neither saw a key
    out.lerp_(other_out.to(out.dtype), share.unsqueeze(-1))
    torch.logaddexp(lse, other_lse, out=lse)


def merge_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> None:
    """Let the sinks join a result over all keys, in place."""
    if sinks is not None:
        out *= torch.sigmoid(lse - sinks).unsqueeze(-1)
        torch.logaddexp(lse, sinks.to(lse.dtype), out=lse)


def sinks_gradient(
    gradient: Tensor, out: Tensor, lse: Tensor, sinks: Tensor | None
) -> Tensor | None:
    """From the output's gradient, and the result that the sinks have joined."""
    if sinks is None:
        return None
    pull = (gradient.to(lse.dtype) * out).sum(-1)
    return -((sinks - lse).exp() * pull).sum((0, 1)).to(sinks.dtype)
