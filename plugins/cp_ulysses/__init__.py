"""Context parallelism by all-to-all (Ulysses): each rank holds a slice of every row.

Attention mixes tokens, but treats each head apart. So ranks trade sequence for heads:

    q, k, v  [rows, length / size, all heads, d]   one all-to-all
             [rows, length, some heads, d]         attention, as on one process
    output   [rows, length / size, all heads, d]   one all-to-all back

Query heads are dealt as evenly as can be, and a rank may get none. Each KV head goes to every rank
that has one of its query heads; autograd sums what they send back for it.

A recurrence treats each group of channels apart, so there ranks trade sequence for groups.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightron_core import (
    Attend,
    Attention,
    AxisOptions,
    Batch,
    Context,
    Decoder,
    Layout,
    Mask,
    Places,
    Plugin,
    Recurrence,
    Trait,
    all_to_all,
    even_share,
    hookimpl,
    redistribute,
)

_SEQUENCE, _HEADS = 1, 2


class Ulysses(Plugin):
    """Split the sequence; trade it for heads around attention."""

    options_model = AxisOptions
    does = (Trait.WRAPS_EXCHANGE,)
    needs_seams = True
    reads_declarations = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.add_axis(self, "sequence", self.options.size, length_multiple=lambda size: size)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        self._group = ctx.mesh.group(axis := ctx.mesh.axes[self.name])
        for kind, exchange in ((Attention, self._exchange), (Recurrence, self._exchange_groups)):
            for mixer in model.modules_of(kind):
                mixer.exchange = partial(exchange, mixer.exchange)
                mixer.claim(axis)

    @hookimpl
    def shard_batch(self, batch: Batch) -> None:
        batch.keep(even_share(batch.length, self._group.size, self._group.index))

    def _exchange(self, inner: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        group = self._group
        rows, length, heads, head_dim = q.shape
        per_kv = heads // k.shape[_HEADS]
        shares = [even_share(heads, group.size, rank) for rank in range(group.size)]
        kv_shares = [_kv_heads_of(share, per_kv) for share in shares]
        own, own_kv = shares[group.index], kv_shares[group.index]

        # With heads as the first dimension, what goes to one rank is one contiguous stretch.
        parts = [
            x.movedim(_HEADS, 0)[chosen.start : chosen.stop]
            for share, kv_share in zip(shares, kv_shares, strict=True)
            for x, chosen in ((q, share), (k, kv_share), (v, kv_share))
        ]
        widths = [len(a) + 2 * len(b) for a, b in zip(shares, kv_shares, strict=True)]
        width = widths[group.index]
        taken = all_to_all(torch.cat(parts), group, widths, [width] * group.size)
        taken = taken.unflatten(0, (group.size, width)).permute(2, 0, 3, 1, 4).flatten(1, 2)
        q, k, v = taken.split([len(own), len(own_kv), len(own_kv)], dim=_HEADS)

        if len(own_kv) > 1 and (own.start % per_kv or own.stop % per_kv):
            # The kernel wants equal groups, so each query head gets a KV head of its own.
            chosen = torch.arange(own.start, own.stop, device=q.device) // per_kv - own_kv.start
            k, v = k.index_select(_HEADS, chosen), v.index_select(_HEADS, chosen)
        out = inner(q, k, v, mask.uncut().with_heads(own))

        out = out.view(rows, group.size, length, len(own), head_dim).permute(1, 3, 0, 2, 4)
        returned = [len(share) for share in shares]
        return all_to_all(out.flatten(0, 1), group, [len(own)] * group.size, returned).movedim(
            0, _HEADS
        )

    def _exchange_groups(
        self, inner: Callable[..., Tensor], x: Tensor, places: Places, groups: range
    ) -> Tensor:
        group = self._group
        own = even_share(len(groups), group.size, group.index)
        x = redistribute(x, group, _HEADS, _SEQUENCE, x.shape[_SEQUENCE] * group.size)
        out = inner(x, places.uncut, groups[own.start : own.stop])
        return redistribute(out, group, _SEQUENCE, _HEADS, len(groups))


def _kv_heads_of(heads: range, per_kv: int) -> range:
    return range(heads.start // per_kv, (heads.stop - 1) // per_kv + 1) if heads else range(0)
