"""Element-wise work between matmuls, fused by torch's compiler."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.kernels import (
    Kernel,
    KernelSet,
    Operation,
    fused,
    operations,
    turn_as_formula,
)


class Inductor(KernelSet):
    """The loss, the gating of MLPs, RoPE and the sums of experts' gradients, each in one pass."""

    priority = -1

    def offers(self) -> Iterator[tuple[Operation, Kernel]]:
        kernel = partial(Kernel, "Inductor")
        gating = operations.gating
        yield operations.loss, kernel(_load_loss, serves_cpu=True)
        yield gating, kernel(lambda _: tuple(map(fused, gating.plain)), serves_cpu=True)
        yield operations.rotation, kernel(lambda _: fused(turn_as_formula))
        yield operations.expert_sums, kernel(lambda _: fused(_add_in_one_pass))


def _add_in_one_pass(totals: Tensor, products: Tensor, counts: Tensor) -> None:
    totals += torch.where(counts == 0, 0, products)


def _log_sum_exp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1, keepdim=True)


def _to_gradient(
    logits: Tensor, normaliser: Tensor, local: Tensor, here: Tensor, scale: Tensor
) -> None:
    is_target = (torch.arange(logits.shape[1], device=logits.device) == local) & here
    logits.copy_(((logits.float() - normaliser).exp() - is_target.float()) * scale)


def _load_loss(device: torch.device) -> Any:
    log_sum_exp, to_gradient = fused(_log_sum_exp), fused(_to_gradient)

    def score(
        logits: Tensor, local: Tensor, here: Tensor, combine: Any, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """It reads the logits twice and writes them once, and never has them in fp32."""
        picked = logits.gather(1, local).float() * here
        normaliser, target_logit = combine(log_sum_exp(logits), picked)
        if scale is not None:
            to_gradient(logits, normaliser, local, here, scale)
        return (normaliser - target_logit).sum(), None if scale is None else logits

    return score
