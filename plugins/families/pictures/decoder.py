"""A decoder with a tower, whose features take the place of the placeholders' embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.family import Decoder
from lightron_core.api.parallel import Batch, Context
from lightron_plugins.families.pictures.processor import ImageProcessor
from lightron_plugins.families.pictures.tower import (
    FEATURE_INDEX,
    SharedTower,
    feature_index,
    with_gradients_for,
)


class SeeingDecoder(Decoder):
    depths = 0
    """Its first layers add further features to their results."""

    def add_tower(self, parts: Sequence[str], processor: ImageProcessor) -> None:
        self.processor = processor
        self.tower = SharedTower(parts, processor, self.compute_dtype, self.depths)
        self.towers: Sequence[SharedTower] = (self.tower,)
        self.ends[self.tower] = {"first"}

    def finish_set_up(self, ctx: Context) -> None:
        super().finish_set_up(ctx)
        self.towers[0].set_up(ctx)
        self._sharded = [entry for entry in ctx.optional_entries if entry.view]

    def prepare(self, batch: Batch) -> None:
        if batch.attachments:
            ids = batch["input_ids"].numpy()
            index = feature_index(ids, batch.attachments, self.processor.placeholder_id)
            batch.extras[FEATURE_INDEX] = index
            ids[index >= 0] = self.config.pad_token_id or 0  # as Gemma 4's second embedding wants

    def embed(self, batch: Batch) -> Any:
        x = super().embed(batch)
        if batch.attachments:
            widths = [1, x.shape[-1], self.depths * x.shape[-1]]
            is_picture, features, deeper = self.tower(batch).split(widths, dim=-1)
            x = torch.where(is_picture > 0, features, x)
        else:
            deeper = x.new_zeros(*x.shape[:2], self.depths * x.shape[-1])
        # Backward has the same steps with pictures or without, so ranks sum gradients in one order.
        x = with_gradients_for(self._sharded, x)
        return (x, _with_gradient(deeper)) if self.depths else x


def _with_gradient(x: Tensor) -> Tensor:
    if x.requires_grad or not torch.is_grad_enabled():
        return x.contiguous()
    return x.contiguous().detach().requires_grad_()
