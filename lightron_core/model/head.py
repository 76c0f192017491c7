"""The head, with its loss. It may hold only a slice of the vocabulary, from `vocab_start` on."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.engine.gradients import gradient_dtype
from lightron_core.engine.rounding import rounded
from lightron_core.model.embedding import localise
from lightron_core.model.kernels import Operation
from lightron_core.model.linear import add_product, bypasses_autograd
from lightron_core.model.precision import at_least_fp32
from lightron_core.parameters import Init, declare
from lightron_core.released import ReleasedHead, score_by

_ALIGNMENT = 64  # rows of the head; a GPU's bf16 matmuls are slow on others


def piece_size(dtype: torch.dtype) -> int:
    """The most tokens whose logits exist at once."""
    return 2048 if dtype == torch.bfloat16 else 512


def _score_in_pieces(
    head: "Head",
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    tokens: int,
    scale: Tensor | None,
    weight_gradient: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss, and the gradients of `scale` times it, made while each piece's logits exist.

    Without a `scale` there are no gradients. The weight's is added to `weight_gradient`, if given.
    """
    exact = at_least_fp32(x.dtype)
    words = len(weight)
    # Each piece makes a pass over the weight's gradient. Without one, small pieces cost little.
    pieces = math.ceil(tokens / piece_size(x.dtype) * (1 if weight.requires_grad else 2))
    size = math.ceil(tokens / pieces)
    matrix = _aligned(rounded(weight, x.dtype))
    targets = targets.masked_fill(targets >= head.vocab_start + words, -1)  # another slice's
    x_gradient = torch.empty_like(x)
    buffer = _logits_buffer(x, math.ceil(len(x) / pieces), len(matrix))
    loss = x.new_zeros((), dtype=exact)
    for rows, row_gradients, wanted in zip(
        *(each.tensor_split(pieces) for each in (x, x_gradient, targets)), strict=True
    ):
        logits = LOGITS.on(x)(buffer[: len(rows)], rows, matrix)
        cap_derivative = head.apply_cap(logits)
        logits[:, words:] = -math.inf
        piece_loss, gradient = score_by(head, logits, wanted, size, scale)
        loss += piece_loss
        if gradient is not None:
            gradient = gradient if cap_derivative is None else gradient.mul_(cap_derivative)
            torch.mm(gradient, matrix, out=row_gradients)
            if weight.requires_grad:
                weight_gradient = add_product(weight_gradient, gradient[:, :words].T, rows, exact)
    return loss, x_gradient, weight_gradient


class _CrossEntropy(torch.autograd.Function):
    """Makes the gradients in forward, and keeps them until backward knows their scale."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        targets, head, tokens, wants_gradients = rest
        scale = x.new_ones((), dtype=at_least_fp32(x.dtype)) if wants_gradients else None
        loss, *ctx.gradients = _score_in_pieces(head, x, weight, targets, tokens, scale)
        ctx.weight = weight
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        weight, (x_gradient, weight_gradient) = ctx.weight, ctx.gradients
        del ctx.gradients
        if weight_gradient is not None and bypasses_autograd(weight) and weight.grad is not None:
            weight.grad.addcmul_(weight_gradient, scale)
            weight_gradient = None
        elif weight_gradient is not None:
            weight_gradient = weight_gradient.mul_(scale).to(weight.dtype)
        return x_gradient.mul_(scale), weight_gradient, None, None, None, None


class DeferredCrossEntropy(torch.autograd.Function):
    """Does all its work in backward, where the weight's gradient can be added in place.

    Its result is NaN until then.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        targets, ctx.head, ctx.tokens = rest
        ctx.save_for_backward(x, targets)
        loss = x.new_full((), math.nan, dtype=at_least_fp32(x.dtype))
        ctx.weight, ctx.loss = weight, loss.detach()
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (x, targets), weight = ctx.saved_tensors, ctx.weight
        in_place = bypasses_autograd(weight) and gradient_dtype(weight) == ctx.loss.dtype
        loss, x_gradient, total = _score_in_pieces(
            ctx.head, x, weight, targets, ctx.tokens, scale, weight.grad if in_place else None
        )
        ctx.loss.copy_(loss)
        if in_place:
            weight.grad, total = total, None
        return x_gradient, None if total is None else total.to(weight.dtype), None, None, None


def _logits_buffer(like: Tensor, rows: int, words: int) -> Tensor:
    """On a CPU, rows that lie a multiple of 4 KiB apart push each other out of the cache."""
    gap = 16 if like.is_cpu and words % 1024 == 0 else 0
    return like.new_empty(rows, words + gap)[:, :words]


def _fill_logits(logits: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    return torch.mm(x, matrix.T, out=logits)


def _exercise_logits(fill: Any, random: Any) -> list[Tensor]:
    x = random(5, 8)
    return [fill(x.new_empty(5, 1100), x, random(1100, 8))]


LOGITS = Operation("logits", _fill_logits, [], _exercise_logits)


def _aligned(matrix: Tensor) -> Tensor:
    missing = -len(matrix) % _ALIGNMENT if matrix.dtype == torch.bfloat16 else 0
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix


Combine = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _score_in_place(
    logits: Tensor, local: Tensor, here: Tensor, combine: Combine, scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The loss and, with a `scale`, that times its gradient, which takes the place of `logits`."""
    exact = logits.to(at_least_fp32(logits.dtype))
    peak = exact.amax(1, keepdim=True)
    picked = exact.gather(1, local)
    odds = exact.sub_(peak).exp_()
    normaliser, target_logit = combine(peak + odds.sum(1, keepdim=True).log(), picked * here)
    loss = (normaliser - target_logit).sum()
    if scale is None:
        return loss, None
    probabilities = torch.mul(odds, (peak - normaliser).exp() * scale, out=logits)
    at_target = ((picked - normaliser).exp() - here.to(exact.dtype)) * scale
    return loss, probabilities.scatter_(1, local, at_target.to(logits.dtype))


def _exercise(score: Any, random: Any) -> tuple[Tensor, Tensor]:
    logits = random(37, 200) * 4
    logits[:, 190:] = -math.inf
    local, here = localise(torch.arange(37, device=logits.device)[:, None] * 7, 0, 190)
    scale = torch.full((), 0.3, device=logits.device)
    return score(logits, local, here, lambda own, picked: (own + 0.5, picked), scale)


LOSS = Operation("loss", _score_in_place, [], _exercise)


class Head(nn.Module, ReleasedHead):
    """The summed cross-entropy of the tokens that have a target. It never holds all logits."""

    weight: Tensor

    def __init__(self, vocab: int, hidden: int, init: Init | None) -> None:
        """Without `init` it has no weight, and is given the embedding's."""
        super().__init__()
        if init:
            declare(self, "weight", [("vocab", vocab), ("hidden", hidden)], init)
        self.vocab_start = 0
        self.operations = [(LOGITS,), (LOSS,)]
        self.real_vocab: int | None = None
        """A teacher's tokens end here, and the rest is padding."""
        self.cap: float | None = None
        """Logits become cap * tanh(logits / cap)."""
        self.combine: Callable[[Tensor], Tensor] = lambda both: both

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
            x = x.index_select(0, scored)
            targets = targets[scored]
        weight = self.weight if tied is None else tied
        if read:
            return read(x, weight, targets)
        return _CrossEntropy.apply(x, weight, targets, self, tokens, torch.is_grad_enabled())

    def apply_cap(self, logits: Tensor) -> Tensor | None:
        """Caps `logits` in place, and returns the cap's derivative at each."""
        if not self.cap:
            return None
        derivative = logits.div_(self.cap).tanh_().square().neg_().add_(1)
        logits.mul_(self.cap)
        return derivative

    def score_scaled(
        self, logits: Tensor, targets: Tensor, size: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The loss of at most `size` tokens and, with a `scale`, the gradient of that times it.

        It overwrites `logits`.
        """

        def combine(normalisers: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
            # Padded to the full size, so that traffic does not depend on the data.
            both = F.pad(torch.cat([normalisers, picked], dim=1), (0, 0, 0, size - len(logits)))
            both = self.combine(both)[: len(logits)]
            return both[:, :1], both[:, 1:]

        local, here = localise(targets[:, None], self.vocab_start, logits.shape[1])
        return LOSS.on(logits)(logits, local, here, combine, scale)
