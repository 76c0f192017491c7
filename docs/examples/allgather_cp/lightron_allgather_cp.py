"""Context parallelism by all-gathering keys and values.

Each rank holds a slice of every row. Its queries stay, and meet the whole row's keys and values:

    q     [rows, length / size, heads, d]
    k, v  [rows, length / size, kv_heads, d]  ->  all-gather  ->  [rows, length, kv_heads, d]
"""

import torch
from torch import Tensor

from lightron_core.api.family import Attention, Decoder, Mask, attend
from lightron_core.api.parallel import (
    AxisOptions,
    Batch,
    Context,
    Layout,
    Plugin,
    Trait,
    all_gather,
    even_share,
    hookimpl,
    seams,
)


class AllGatherCp(Plugin):
    """Split the sequence; gather keys and values for attention."""

    api_version = 1
    options_model = AxisOptions  # a `size`
    does = (Trait.REPLACES_KERNEL,)
    excludes = (Trait.REPLACES_KERNEL,)
    follows = (Trait.WRAPS_EXCHANGE,)
    needs_seams = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        # Rows are padded to a multiple of the size, so that all slices are equally long.
        layout.add_axis(self, "sequence", self.options.size, length_multiple=lambda size: size)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        self.group = ctx.mesh.group(ctx.mesh.axes[self.name])
        for attention in model.modules_of(Attention):
            seams.attention_kernel.replace(attention, self.kernel, by=self)
            attention.claim(ctx.mesh.axes[self.name])  # `attend` applies a mask's sinks and cap

    @hookimpl
    def shard_batch(self, batch: Batch) -> None:
        batch.keep(even_share(batch.length, self.group.size, self.group.index))

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        # In backward this is a reduce-scatter, which takes each key's gradient home.
        k, v = all_gather(torch.stack([k, v]), self.group, dim=2)
        return attend(q, k, v, mask.with_keys(mask.uncut().keys))
