"""The two ends of the model: the embedding, and the head with its loss.

Either may hold only a slice of the vocabulary, which begins at `vocab_start`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.engine.gradients import gradient_of
from lightron_core.model.linear import add_product, bypasses_autograd
from lightron_core.model.precision import at_least_fp32
from lightron_core.parameters import Init, declare


class _Lookup(torch.autograd.Function):
    """Adds to the rows that were read, where autograd would make a whole table of zeros."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight, ctx.ids = weight, ids
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        gradient_of(ctx.weight).index_add_(0, ctx.ids.flatten(), gradient.flatten(0, -2))
        return None, None


def localise(ids: Tensor, start: int, size: int) -> tuple[Tensor, Tensor]:
    """Indices into a slice of the vocabulary, and which of them are really in it."""
    local = ids - start
    return local.clamp(0, size - 1), (local >= 0) & (local < size)


class Embedding(nn.Module):
    weight: Tensor

    def __init__(self, vocab: int, hidden: int, init: Init, frozen_id: int | None) -> None:
        super().__init__()
        declare(self, "weight", [("vocab", vocab), ("hidden", hidden)], init)
        self.vocab, self.vocab_start = vocab, 0
        self.scale = 1.0
        # As in transformers, looking up `pad_token_id` gives its row no gradient.
        self.frozen_id = None if frozen_id is None else frozen_id % vocab

    def forward(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        weight = self.weight
        local, here = localise(ids, self.vocab_start, len(weight))
        direct = bypasses_autograd(weight) and weight.dtype == at_least_fp32(weight.dtype)
        vectors = (_Lookup.apply(weight, local) if direct else F.embedding(local, weight)).to(dtype)
        if self.scale != 1:
            vectors = vectors * self.scale
        if self.frozen_id is not None:
            vectors = torch.where((ids == self.frozen_id)[..., None], vectors.detach(), vectors)
        return vectors * here[..., None] if len(weight) < self.vocab else vectors


def piece_size(dtype: torch.dtype) -> int:
    """The most tokens whose logits exist at once."""
    return 2048 if dtype == torch.bfloat16 else 512


class _CrossEntropy(torch.autograd.Function):
    """Works through the tokens in pieces, and makes the gradients while a piece's logits exist."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, head: "Head", tokens: int, grad: bool
    ) -> Tensor:
        exact = at_least_fp32(x.dtype)
        pieces = math.ceil(tokens / piece_size(x.dtype))
        size, matrix = math.ceil(tokens / pieces), weight.to(x.dtype)
        x_gradient, weight_gradient = torch.empty_like(x), None
        buffer = x.new_empty(math.ceil(len(x) / pieces), len(matrix))
        loss = x.new_zeros((), dtype=exact)
        for rows, row_gradients, wanted in zip(
            *(each.tensor_split(pieces) for each in (x, x_gradient, targets)), strict=True
        ):
            logits = torch.mm(rows, matrix.T, out=buffer[: len(rows)])
            slopes = head.apply_cap(logits)
            piece_loss, errors = head.score(logits, wanted, size, grad)
            loss += piece_loss
            if errors is not None:
                errors = errors if slopes is None else errors.mul_(slopes)
                torch.mm(errors, matrix, out=row_gradients)
                if weight.requires_grad:
                    weight_gradient = add_product(weight_gradient, errors.T, rows, exact)
        ctx.weight, ctx.gradients = weight, [x_gradient, weight_gradient]
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        weight, (x_gradient, weight_gradient) = ctx.weight, ctx.gradients
        del ctx.gradients
        if weight_gradient is None:
            pass
        elif bypasses_autograd(weight) and weight.grad is not None:
            weight.grad.addcmul_(weight_gradient, scale)
            weight_gradient = None
        else:
            weight_gradient = weight_gradient.mul_(scale).to(weight.dtype)
        return x_gradient.mul_(scale), weight_gradient, None, None, None, None


class Head(nn.Module):
    """The summed cross-entropy of the tokens that have a target. It never holds all logits."""

    weight: Tensor

    def __init__(self, vocab: int, hidden: int, init: Init | None) -> None:
        """Without `init` it has no weight, and is given the embedding's."""
        super().__init__()
        if init:
            declare(self, "weight", [("vocab", vocab), ("hidden", hidden)], init)
        self.vocab_start = 0
        self.cap: float | None = None
        """Logits become cap * tanh(logits / cap)."""
        self.combine: Callable[[Tensor], Tensor] = lambda both: both
        """From this slice's [tokens, (log-sum-exp, target logit)] to the whole vocabulary's."""

    def forward(
        self,
        x: Tensor,
        targets: Tensor,
        scored: Tensor,
        tied: Tensor | None,
        read: Callable[[Tensor, Tensor, Tensor], Any] | None = None,
    ) -> Any:
        """The loss or else `read(x, weight, targets)`, for the tokens `scored` alone."""
        x, targets, tokens = x.flatten(0, 1), targets.flatten(), targets.numel()
        if len(scored) < tokens:
            x, targets = x.index_select(0, scored), targets[scored]
        weight = self.weight if tied is None else tied
        if read:
            return read(x, weight, targets)
        return _CrossEntropy.apply(x, weight, targets, self, tokens, torch.is_grad_enabled())

    def apply_cap(self, logits: Tensor) -> Tensor | None:
        """Caps `logits` in place, and returns the slope at each."""
        if not self.cap:
            return None
        slopes = logits.div_(self.cap).tanh_().square().neg_().add_(1)
        logits.mul_(self.cap)
        return slopes

    def score(
        self, logits: Tensor, targets: Tensor, size: int, grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The loss of at most `size` tokens and, with `grad`, its gradient. Overwrites `logits`."""
        local, here = localise(targets[:, None], self.vocab_start, logits.shape[1])
        exact = logits.to(at_least_fp32(logits.dtype))
        peak, picked = exact.amax(1, keepdim=True), exact.gather(1, local)
        odds = exact.sub_(peak).exp_()
        # Padded to the full size, so that traffic does not depend on the data.
        both = torch.cat([peak + odds.sum(1, keepdim=True).log(), picked * here], dim=1)
        both = self.combine(F.pad(both, (0, 0, 0, size - len(logits))))
        normaliser, target_logit = both[: len(logits)].split(1, dim=1)
        loss = (normaliser - target_logit).sum()
        if not grad:
            return loss, None
        probabilities = odds.mul_((peak - normaliser).exp()).to(logits.dtype)
        at_target = (picked - normaliser).exp() - here.to(exact.dtype)
        return loss, probabilities.scatter_(1, local, at_target.to(logits.dtype))
