"""Muon: each projection matrix moves along its momentum, made orthogonal.

That is a function of the whole matrix, so each one is brought to one rank, however the stack has
cut it. Embeddings, the head, routers and vectors take AdamW. The step is scaled to AdamW's usual
size, so both share the learning rate and the weight decay.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lightron_core.api import Options
from lightron_core.api.family import Experts, Layer, Linear, Tower
from lightron_core.api.learning import Update, WholeMatrices
from lightron_core.api.parallel import Context, Entry
from lightron_plugins.optimizers.adamw import AdamW


class MuonOptions(Options):
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95
    """Of Nesterov's kind."""


class Muon(AdamW):
    """Orthogonalised momentum for the projections in layers, and AdamW for the rest."""

    options_model = MuonOptions

    def set_up(self, ctx: Context) -> None:
        self._matrices = WholeMatrices(
            ctx, [e for e in ctx.ledger if e.trainable and _is_projection(e)]
        )

    def state_names(self, entry: Entry) -> Sequence[str]:
        return ["momentum"] if _is_projection(entry) else super().state_names(entry)

    def update(self, ctx: Context, updates: Sequence[Update], count: int) -> None:
        super().update(ctx, [each for each in updates if "momentum" not in each.state], count)
        own = [each for each in updates if "momentum" in each.state]
        momentum = self.options.momentum
        for each in own:  # the gradient becomes the direction
            each.gradient.lerp_(each.state["momentum"].lerp_(each.gradient, 1 - momentum), momentum)
        self._matrices.map(
            partial(orthogonalised, dtype=ctx.dtype), {each.entry: each.gradient for each in own}
        )
        for each in own:
            size = 0.2 * max(each.entry.shape[-2:]) ** 0.5
            each.weight.mul_(1 - each.learning_rate * each.weight_decay)
            each.weight.sub_(each.gradient, alpha=each.learning_rate * size)


def _is_projection(entry: Entry) -> bool:
    owner = entry.owner
    if isinstance(owner, Experts):
        return len(entry.shape) == 3
    if len(entry.shape) != 2 or min(entry.shape) == 1:
        return False
    if entry.inside(Layer):
        return isinstance(owner, Linear) and "scores" not in entry.dims
    if entry.inside(Tower) and ".layers." not in entry.name:
        return False
    return not all(entry.dims) and "_proj" in entry.name  # transformers' modules declare nothing


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Five steps of Newton-Schulz, with the coefficients of Jordan et al. (2024), in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.to(matrices.dtype)
