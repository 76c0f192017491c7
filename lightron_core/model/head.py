"""The head, with its loss. It may hold only a slice of the vocabulary, from `vocab_start` on."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from lightron_core.engine.rounding import rounded
from lightron_core.model.embedding import localise
from lightron_core.model.fusing import fused
from lightron_core.model.kernels import Kernel, Operation
from lightron_core.model.linear import add_product, bypasses_autograd
from lightron_core.model.precision import at_least_fp32
from lightron_core.parameters import Init, declare

_ALIGNMENT = 64  # rows of the head; a GPU's bf16 matmuls are slow on others


def piece_size(dtype: torch.dtype) -> int:
    """The most tokens whose logits exist at once."""
    return 2048 if dtype == torch.bfloat16 else 512


class _CrossEntropy(torch.autograd.Function):
    """Works through the tokens in pieces, and makes the gradients while a piece's logits exist.

    If the loss's gradient is known to be `slope`, the weight's goes straight into `weight.grad`.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, targets, head, tokens, grad, slope = inputs
        exact = at_least_fp32(x.dtype)
        words = len(weight)
        # Each piece makes a pass over the weight's gradient. Without one, small pieces cost little.
        pieces = math.ceil(tokens / piece_size(x.dtype) * (1 if weight.requires_grad else 2))
        size = math.ceil(tokens / pieces)
        matrix = _aligned(rounded(weight, x.dtype))
        targets = targets.masked_fill(targets >= head.vocab_start + words, -1)  # another slice's
        is_direct = slope is not None and bypasses_autograd(weight) and weight.dtype == exact
        total = weight.grad if is_direct else None
        x_gradient = torch.empty_like(x)
        buffer = _logits_buffer(x, math.ceil(len(x) / pieces), len(matrix))
        loss = x.new_zeros((), dtype=exact)
        for rows, row_gradients, wanted in zip(
            *(each.tensor_split(pieces) for each in (x, x_gradient, targets)), strict=True
        ):
            logits = _fill_logits(buffer[: len(rows)], rows, matrix)
            slopes = head.apply_cap(logits)
            logits[:, words:] = -math.inf
            piece_loss, errors = head.score(logits, wanted, size, grad)
            loss += piece_loss
            if errors is not None:
                errors = errors if slopes is None else errors.mul_(slopes)
                torch.mm(errors, matrix, out=row_gradients)
                if weight.requires_grad:
                    total = add_product(
                        total, errors[:, :words].T, rows, exact, slope if is_direct else 1
                    )
        if is_direct:
            weight.grad, total = total, None
        ctx.weight = weight
        ctx.gradients = [x_gradient, total]
        ctx.slope = slope
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        weight, (x_gradient, weight_gradient) = ctx.weight, ctx.gradients
        del ctx.gradients
        if ctx.slope is not None:
            message = "the loss was scaled, although the objective gave it as `is_loss`"
            torch._assert_async((scale - ctx.slope).abs() <= 1e-6 * ctx.slope, message)
        if weight_gradient is not None and bypasses_autograd(weight) and weight.grad is not None:
            weight.grad.addcmul_(weight_gradient, scale)
            weight_gradient = None
        elif weight_gradient is not None:
            weight_gradient = weight_gradient.mul_(scale).to(weight.dtype)
        return x_gradient.mul_(scale), weight_gradient, *[None] * 5


def _logits_buffer(like: Tensor, rows: int, words: int) -> Tensor:
    """On a CPU, rows that lie a multiple of 4 KiB apart push each other out of the cache."""
    gap = 16 if like.is_cpu and words % 1024 == 0 else 0
    return like.new_empty(rows, words + gap)[:, :words]


def _fill_logits(logits: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """A CPU is also faster on a block of words at a time."""
    words = 1024 if x.is_cpu and not is_fake(x) else len(matrix)
    for out, block in zip(logits.split(words, 1), matrix.split(words), strict=True):
        torch.mm(x, block.T, out=out)
    return logits


def _aligned(matrix: Tensor) -> Tensor:
    missing = -len(matrix) % _ALIGNMENT if matrix.dtype == torch.bfloat16 else 0
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix


Combine = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _score_in_place(
    logits: Tensor, local: Tensor, here: Tensor, combine: Combine, grad: bool
) -> tuple[Tensor, Tensor | None]:
    exact = logits.to(at_least_fp32(logits.dtype))
    peak = exact.amax(1, keepdim=True)
    picked = exact.gather(1, local)
    odds = exact.sub_(peak).exp_()
    normaliser, target_logit = combine(peak + odds.sum(1, keepdim=True).log(), picked * here)
    loss = (normaliser - target_logit).sum()
    if not grad:
        return loss, None
    probabilities = torch.mul(odds, (peak - normaliser).exp(), out=logits)
    at_target = (picked - normaliser).exp() - here.to(exact.dtype)
    return loss, probabilities.scatter_(1, local, at_target.to(logits.dtype))


def _log_sum_exp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1, keepdim=True)


def _to_errors(logits: Tensor, normaliser: Tensor, local: Tensor, here: Tensor) -> None:
    is_target = (torch.arange(logits.shape[1], device=logits.device) == local) & here
    logits.copy_((logits.float() - normaliser).exp() - is_target.float())


def _score_fused(
    passes: Any, logits: Tensor, local: Tensor, here: Tensor, combine: Combine, grad: bool
) -> tuple[Tensor, Tensor | None]:
    """It reads the logits twice and writes them once, and never has them in fp32."""
    log_sum_exp, to_errors = passes
    normaliser, target_logit = combine(log_sum_exp(logits), logits.gather(1, local).float() * here)
    if grad:
        to_errors(logits, normaliser, local, here)
    return (normaliser - target_logit).sum(), logits if grad else None


def _load_fused(device: torch.device) -> Any:
    return partial(_score_fused, (fused(_log_sum_exp), fused(_to_errors)))


def _exercise(score: Any, draw: Any) -> tuple[Tensor, Tensor]:
    logits = draw(37, 200) * 4
    logits[:, 190:] = -math.inf
    local, here = localise(torch.arange(37, device=logits.device)[:, None] * 7, 0, 190)
    return score(logits, local, here, lambda own, picked: (own + 0.5, picked), True)


LOSS = Operation(
    "loss",
    _score_in_place,
    [Kernel("Inductor", _load_fused, serves_cpu=True)],
    _exercise,
)


class Head(nn.Module):
    """The summed cross-entropy of the tokens that have a target. It never holds all logits."""

    weight: Tensor

    def __init__(self, vocab: int, hidden: int, init: Init | None) -> None:
        """Without `init` it has no weight, and is given the embedding's."""
        super().__init__()
        if init:
            declare(self, "weight", [("vocab", vocab), ("hidden", hidden)], init)
        self.vocab_start = 0
        self.operations = [(LOSS,)]
        self._slope: float | None = None
        self._real_vocab: int | None = None  # a teacher's tokens end here, and the rest is padding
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
            x = x.index_select(0, scored)
            targets = targets[scored]
        weight = self.weight if tied is None else tied
        if read:
            return read(x, weight, targets)
        grad = torch.is_grad_enabled()
        return _CrossEntropy.apply(
            x, weight, targets, self, tokens, grad, self._slope if grad else None
        )

    @contextmanager
    def _knowing(self, slope: float | None) -> Iterator[None]:
        """Within this, the loss's gradient will be `slope`."""
        self._slope = slope
        try:
            yield
        finally:
            self._slope = None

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

        def combine(normalisers: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
            # Padded to the full size, so that traffic does not depend on the data.
            both = F.pad(torch.cat([normalisers, picked], dim=1), (0, 0, 0, size - len(logits)))
            both = self.combine(both)[: len(logits)]
            return both[:, :1], both[:, 1:]

        local, here = localise(targets[:, None], self.vocab_start, logits.shape[1])
        return LOSS.on(logits)(logits, local, here, combine, grad)
