"""A decoder's logits, made a piece at a time and made again in backward.

The number of pieces, and the size to which each is padded for `Head.combine`, follow from the
batch's shape alone, so the ranks' traffic does not depend on which tokens have a target.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.batches import Batch
from lightron_core.engine.layout import even_share
from lightron_core.engine.rounding import rounded
from lightron_core.model.embedding import localise
from lightron_core.model.head import DeferredCrossEntropy, Head, piece_size
from lightron_core.model.linear import FEW_TOKENS, THIN_PRODUCT, add_product, bypasses_autograd
from lightron_core.model.precision import at_least_fp32
from lightron_core.model.prediction import ABSENT, FrozenLogits, Vocabulary

_TEMPORARIES = 8  # about how many tensors like its logits a function of them holds


class _Reading(Protocol):
    """Some numbers for each token, from a piece of logits that it may overwrite."""

    def values(self, logits: Tensor, piece: slice) -> Tensor: ...
    def logits_gradient(
        self, logits: Tensor, piece: slice, values: Tensor, gradient: Tensor
    ) -> Tensor: ...


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, head: Head, pieces: list[slice], reading: _Reading
    ) -> Tensor:
        matrix = rounded(weight, x.dtype)
        parts = [reading.values(_logits(x[p], matrix, head)[0], p) for p in pieces]
        values = torch.cat(parts)
        ctx.save_for_backward(x, values)
        ctx.weight, ctx.head, ctx.pieces, ctx.reading = weight, head, pieces, reading
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, values), weight = ctx.saved_tensors, ctx.weight
        matrix = rounded(weight, x.dtype)
        x_gradient = torch.empty_like(x)
        exact = at_least_fp32(x.dtype)
        in_place = bypasses_autograd(weight) and getattr(weight.grad, "dtype", None) == exact
        total = weight.grad if in_place else None
        for piece in ctx.pieces:
            logits, cap_derivative = _logits(x[piece], matrix, ctx.head)
            d_logits = ctx.reading.logits_gradient(
                logits, piece, values[piece], gradient[piece]
            ).to(x.dtype)
            d_logits = d_logits if cap_derivative is None else d_logits.mul_(cap_derivative)
            torch.mm(d_logits, matrix, out=x_gradient[piece])
            if weight.requires_grad:
                total = add_product(total, d_logits.T, x[piece], exact)
            del logits, d_logits  # or two pieces would exist at once
        weight_gradient = None if in_place or total is None else total.to(weight.dtype)
        return x_gradient, weight_gradient, None, None, None


def _logits(
    x: Tensor, matrix: Tensor, head: Head, is_thin: bool = False
) -> tuple[Tensor, Tensor | None]:
    logits = THIN_PRODUCT.on(x)(x, matrix) if is_thin else x @ matrix.T
    cap_derivative = head.apply_cap(logits)
    logits = logits.to(at_least_fp32(x.dtype))
    if head.real_vocab:
        logits[:, max(0, head.real_vocab - head.vocab_start) :] = ABSENT
    return logits, cap_derivative


@dataclass
class _WholeVocabulary(Vocabulary):
    head: Head
    size: int

    def combine(self, normalisers: Tensor, summands: Tensor) -> Tensor:
        both = F.pad(torch.cat([normalisers, summands], 1), (0, 0, 0, self.size - len(summands)))
        return self.head.combine(both)[: len(summands)]

    def add_up(self, summands: Tensor) -> Tensor:
        return self.combine(torch.zeros_like(summands), summands)[:, 1:]

    def sum(self, values: Tensor) -> Tensor:
        return _Combine.apply(super().sum(values), self, False)

    def logsumexp(self, values: Tensor) -> Tensor:
        return _Combine.apply(super().logsumexp(values), self, True)


class _Combine(torch.autograd.Function):
    """Every rank uses the result on its own slice, so the result's gradients are summed."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, vocabulary: _WholeVocabulary, is_log: bool) -> Tensor:
        whole = vocabulary.combine(own, own)[:, :1] if is_log else vocabulary.add_up(own)
        ctx.vocabulary = vocabulary
        ctx.share = (own - whole).exp() if is_log else 1
        return whole.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.vocabulary.add_up(gradient) * ctx.share, None, None


@dataclass
class _NormalisersAndTargets:
    vocabulary: _WholeVocabulary
    targets: Tensor
    temperature: float

    def values(self, logits: Tensor, piece: slice) -> Tensor:
        logits = self._cooled(logits)
        local, here = self._targets_in(logits, piece)
        peak = logits.amax(1, keepdim=True)
        picked = logits.gather(1, local)
        normalisers = peak + logits.sub_(peak).exp_().sum(1, keepdim=True).log()
        return self.vocabulary.combine(normalisers, picked * here)

    def logits_gradient(
        self, logits: Tensor, piece: slice, values: Tensor, gradient: Tensor
    ) -> Tensor:
        local, here = self._targets_in(logits, piece)
        gradient = gradient / self.temperature
        d_logits = self._cooled(logits).sub_(values[:, :1]).exp_().mul_(gradient[:, :1])
        return d_logits.scatter_add_(1, local, gradient[:, 1:] * here)

    def _cooled(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def _targets_in(self, logits: Tensor, piece: slice) -> tuple[Tensor, Tensor]:
        start = self.vocabulary.head.vocab_start
        return localise(self.targets[piece, None], start, logits.shape[1])


@dataclass
class _Mapped:
    vocabulary: _WholeVocabulary
    function: Callable[..., Tensor]
    others: tuple[FrozenLogits, ...]

    def values(self, logits: Tensor, piece: slice) -> Tensor:
        others = (other.piece(piece) for other in self.others)
        return self.function(self.vocabulary, logits, *others).flatten()

    def logits_gradient(
        self, logits: Tensor, piece: slice, values: Tensor, gradient: Tensor
    ) -> Tensor:
        with torch.enable_grad():
            again = self.values(logits.requires_grad_(), piece)
        # All slices have the same result, so one of them starts its gradient.
        is_first = self.vocabulary.head.vocab_start == 0
        return torch.autograd.grad(again, logits, gradient * is_first)[0]


@dataclass
class _Frozen:
    x: Tensor
    matrix: Tensor
    head: Head

    @property
    def is_padded(self) -> bool:
        return bool(self.head.real_vocab)

    def piece(self, targets: slice) -> Tensor:
        return _logits(self.x[targets], self.matrix, self.head)[0]


@dataclass
class HeadLogits:
    """The `Logits` of a decoder's last hidden states."""

    head: Head
    x: Tensor
    batch: Batch
    tied: Tensor | None
    is_loss_watched: bool
    """Something reads the loss as soon as forward ends."""

    def cross_entropy(self, may_defer: bool) -> Tensor:
        def deferred(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
            tokens = self.batch["targets"].numel()
            return DeferredCrossEntropy.apply(x, weight, targets, self.head, tokens)

        if may_defer and self.x.requires_grad and not self.is_loss_watched:
            return self._read(deferred)
        return self.head(self.x, self.batch["targets"], self.batch.scored, self.tied)

    def normalisers_and_targets(self, temperature: float = 1) -> Tensor:
        reading = partial(_NormalisersAndTargets, temperature=temperature)
        return self._in_pieces(piece_size(self.x.dtype), reading)

    def map(self, function: Callable[..., Tensor], others: tuple[FrozenLogits, ...]) -> Tensor:
        most = piece_size(self.x.dtype) // _TEMPORARIES
        return self._in_pieces(most, lambda vocabulary, _: _Mapped(vocabulary, function, others))

    def frozen(self) -> FrozenLogits:
        def keep(x: Tensor, weight: Tensor, _: Tensor) -> _Frozen:
            # A frozen weight never changes, but a plugin that shards it frees it after each pass.
            kept = vars(self.head)
            if "_frozen_matrix" not in kept:
                kept["_frozen_matrix"] = weight.detach().to(x.dtype, copy=True)
            return _Frozen(x.detach(), kept["_frozen_matrix"], self.head)

        return self._read(keep)

    def scores(self) -> Tensor:
        return self.head(self.x, self.batch["targets"], self.batch.scored, None)

    def own_slice(self) -> tuple[Tensor, int]:
        def read(x: Tensor, weight: Tensor, _: Tensor) -> Tensor:
            return _logits(x, rounded(weight, x.dtype), self.head, len(x) <= FEW_TOKENS)[0]

        return self._read(read), self.head.vocab_start

    def _in_pieces(
        self, most: int, reading: Callable[[_WholeVocabulary, Tensor], _Reading]
    ) -> Tensor:
        tokens = self.batch["targets"].numel()
        count = math.ceil(tokens / most)
        vocabulary = _WholeVocabulary(self.head, math.ceil(tokens / count))

        def read(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
            shares = (even_share(len(x), count, number) for number in range(count))
            pieces = [slice(share.start, share.stop) for share in shares]
            return _InPieces.apply(x, weight, self.head, pieces, reading(vocabulary, targets))

        return self._read(read)

    def _read(self, read: Callable[[Tensor, Tensor, Tensor], Any]) -> Any:
        batch = self.batch
        return self.head(self.x, batch["targets"], batch.scored, self.tied, read)
