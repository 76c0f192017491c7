"""Expert parallelism: each rank holds some of the experts, and tokens travel to them.

It adds no ranks. It takes those that already split rows or the sequence, which hold different
tokens, and so turns a sum of expert gradients into an exchange of tokens:

    [own tokens, sorted by expert]  -> all-to-all ->  [all ranks' tokens for the own experts]
    [their outputs]                 <- all-to-all <-  the own experts

The counts go first, since no rank knows how many tokens it will get. A rank that receives no tokens
still takes part in the exchange.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from pydantic import PositiveInt
from torch import Tensor

from lightron_core import (
    Context,
    Decoder,
    Experts,
    Layout,
    Options,
    Plugin,
    Trait,
    all_to_all,
    even_share,
    hookimpl,
    read_counts,
)


class EpOptions(Options):
    size: PositiveInt | None = None
    """Ranks that share out the experts: a divisor of those that split tokens, by default all."""


class ExpertParallel(Plugin):
    """Deal out the experts of a mixture; send tokens to them."""

    options_model = EpOptions
    does = (Trait.CUTS_WEIGHTS,)
    follows = (Trait.CHANGES_MODEL,)
    needs_seams = True
    reads_declarations = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.fold_axis(self, self.options.size)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        axes, count = ctx.mesh.folded[self.name], model.spec.experts
        self._group = group = ctx.mesh.group(*axes)
        if not model.spec.sparse_layers:
            if ctx.is_second_model:  # a dense teacher of a mixture
                return
            raise self.error("this model has no experts. Remove it, or train a mixture.")
        if group.size > count:
            fitting = max(n for n in range(1, count + 1) if group.size % n == 0)
            raise self.error(f"size {group.size} is more than the {count} experts. Try {fitting}.")
        shares = [even_share(count, group.size, rank) for rank in range(group.size)]
        self._held = [len(share) for share in shares]
        for entry in ctx.ledger:
            if "experts" in entry.dims:
                entry.cut(entry.dims.index("experts"), shares[group.index], over=axes)
        for experts in model.modules_of(Experts):
            experts.dispatch = partial(self._dispatch, experts.dispatch)

    def _dispatch(self, inner: Callable[..., Tensor], tokens: Tensor, counts: Tensor) -> Tensor:
        group, own = self._group, self._held[self._group.index]
        arriving = counts.new_empty(group.size, own)
        group.all_to_all(arriving, counts, [own] * group.size, self._held, "statistics").wait()
        by_expert = read_counts(counts, len(tokens))
        send = [sum(by_expert[a:b]) for a, b in pairwise(accumulate(self._held, initial=0))]
        take = read_counts(arriving.sum(1), send[group.index] * group.size)
        received = all_to_all(tokens, group, send, take)

        # They come sorted by rank, and then by expert; the experts want it the other way round.
        labels = torch.arange(own, device=counts.device).repeat(group.size)
        labels = labels.repeat_interleave(arriving.flatten(), output_size=len(received))
        order = labels.argsort(stable=True)
        outputs = inner(received.index_select(0, order), arriving.sum(0))
        return all_to_all(outputs.index_select(0, order.argsort()), group, take, send)
