"""The embedding. It may hold only a slice of the vocabulary, which begins at `vocab_start`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.engine.gradients import gradient_of
from lightron_core.model.linear import bypasses_autograd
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
