"""Tensor parallelism: each rank holds some of the heads, FFN columns and vocabulary.

Attention, a recurrence, the MLP and the experts are *regions*. Within one, the first matrices are
cut by output (column linears) and the last by input (a row linear), so a rank gets a partial sum:

    x [rows, length, hidden] -> enter -> this rank's heads or columns -> leave -> the sum

Plainly, `enter` hands x to all ranks and `leave` all-reduces. With `sequence_parallel` a rank has
only [rows, length / size, hidden] between regions: `enter` all-gathers, `leave` reduce-scatters.
The embedding only leaves; the head only enters, and shares two numbers a token instead of logits.
A vision tower stays whole: each rank encodes other pictures, and the result leaves too.

An MLP treats each token apart, so it takes them in pieces, and one piece travels while another is
computed.
"""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from lightron_core.api.family import (
    Decoder,
    Embedding,
    Experts,
    Head,
    Linear,
    MixtureOfExperts,
    Mlp,
    Region,
    RmsNorm,
    Tower,
)
from lightron_core.api.parallel import (
    AxisOptions,
    Batch,
    Context,
    Entry,
    Group,
    InFlight,
    Layout,
    Plugin,
    Role,
    Trait,
    all_gather,
    all_reduce,
    broadcast_value,
    copy_to,
    even_share,
    hookimpl,
    overlapped,
    reduce_scatter,
    seams,
    start_all_gather,
    start_all_reduce,
    start_copy_to,
    start_reduce_scatter,
)
from lightron_plugins.tp.shares import Shares

_SEQUENCE = 1


class TpOptions(AxisOptions):
    sequence_parallel: bool = False
    """Also cut the activations between attention and MLP blocks, along the sequence."""
    broadcast_batch: bool = False
    """Only the group's first rank reads the data, and sends each micro-batch to the others."""
    pieces: PositiveInt = 2
    """An MLP takes its tokens in this many pieces, to compute while they travel. 1 turns it off."""


class TensorParallel(Plugin):
    """Split heads, FFN columns and the vocabulary."""

    options_model = TpOptions
    options: TpOptions
    does = (Trait.CUTS_WEIGHTS,)
    follows = (Trait.CHANGES_MODEL,)
    needs_seams = True
    reads_declarations = True
    handles_shared_prompts = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        cuts = self.options.sequence_parallel
        layout.add_axis(
            self,
            "weights",
            self.options.size,
            length_multiple=lambda size: size if cuts else 1,
            copies_activations=not cuts,
        )

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        axis = ctx.mesh.axes[self.name]
        self._group = ctx.mesh.group(axis)
        if self.options.broadcast_batch and self._group.index:
            seams.reads_data.replace(ctx, False, by=self)
        shares = Shares(ctx.ledger, axis, self._group.index, self.error)

        for entry in ctx.ledger:
            # What stays uncut sees only this rank's share of the work, in a region always.
            if self.options.sequence_parallel or any(map(entry.inside, (Region, Head, Tower))):
                entry.mark(Role.PARTIAL, [axis])
            for dim, over in shares.cut(entry).items():
                self._adjust_owner(entry, dim, ctx.mesh.group(over))

        for region in model.modules_of(Region):
            region.claim(axis)
            if type(region) is Mlp and axis.size > 1:
                seams.forward.wrap(region, self._in_pieces, by=self)
                continue
            is_experts = isinstance(region, Experts)
            region.register_forward_pre_hook(
                self._enter_experts if is_experts else self._enter_first
            )
            region.register_forward_hook(self._leave)
            if "heads" in region.units:
                seams.first_head.replace(region, shares.of(region, "heads")[0].start, by=self)
        if self.options.sequence_parallel:
            for mixture in model.modules_of(MixtureOfExperts):
                mixture.gate.register_forward_hook(self._gather_scores)
        for embedding in model.modules_of(Embedding):
            seams.vocab_start.replace(
                embedding, even_share(embedding.vocab, axis.size, self._group.index).start, by=self
            )
            embedding.register_forward_hook(self._leave)
        for tower in model.modules_of(Tower):
            tower.claim(axis)
            tower.register_forward_hook(self._leave)
        for head in model.modules_of(Head):
            seams.vocab_start.replace(
                head, even_share(model.spec.vocab, axis.size, self._group.index).start, by=self
            )
            head.register_forward_pre_hook(self._enter_first)
            seams.combine.replace(head, self._combine_softmax, by=self)

    @hookimpl
    def shard_batch(self, batch: Batch) -> None:
        if self.options.broadcast_batch:
            first = broadcast_value(self._group, batch, "batch")
            batch.fields, batch.places, batch.extras = first.fields, first.places, first.extras

    def _enter(self, x: Tensor) -> Tensor:
        if self.options.sequence_parallel:
            return all_gather(x, self._group, _SEQUENCE)
        return copy_to(x, self._group)

    def _in_pieces(self, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        count = (
            min(self.options.pieces, x.shape[_SEQUENCE]) if not torch.compiler.is_compiling() else 1
        )
        if count == 1:
            return self._leave(None, None, mlp(self._enter(x)))
        pieces = x.tensor_split(count, _SEQUENCE)
        results = overlapped(
            count,
            fetch=lambda number: self._start_entering(pieces[number]),
            compute=lambda _, piece: mlp(piece),
            send=lambda _, share: self._start_leaving(share),
        )
        return torch.cat(results, _SEQUENCE)

    def _start_entering(self, x: Tensor) -> InFlight:
        if self.options.sequence_parallel:
            return start_all_gather(x, self._group, _SEQUENCE)
        return start_copy_to(x, self._group)

    def _start_leaving(self, share: Tensor) -> InFlight:
        if self.options.sequence_parallel:
            return start_reduce_scatter(share, self._group, _SEQUENCE)
        return start_all_reduce(share, self._group)

    def _adjust_owner(self, entry: Entry, dim: int, parts: Group) -> None:
        """Tell a module that the ranks of `parts` have shared out dimension `dim` of its weight."""
        owner = entry.owner
        if isinstance(owner, RmsNorm):
            seams.norm_sum.replace(owner, lambda x: copy_to(all_reduce(x, parts), parts), by=self)
        elif isinstance(owner, Experts) or (isinstance(owner, Linear) and dim == 1):
            seams.adds_bias.replace(owner, parts.index == 0, by=self)

    def _enter_first(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._enter(arguments[0]), *arguments[1:]

    def _enter_experts(self, experts: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Routing stays outside the region: all ranks repeat it, so its loss counts once."""
        x, weights, *rest = arguments
        return self._enter(x), copy_to(weights, self._group), *rest

    def _gather_scores(self, gate: nn.Module, arguments: Any, scores: Tensor) -> Tensor:
        return all_gather(scores, self._group, _SEQUENCE, repeated=True)

    def _leave(self, module: nn.Module | None, arguments: Any, share: Any) -> Any:
        if isinstance(share, tuple):
            return self._leave(module, arguments, share[0]), *share[1:]
        if self.options.sequence_parallel:
            return reduce_scatter(share, self._group, _SEQUENCE)
        return all_reduce(share, self._group)

    def _combine_softmax(self, both: Tensor) -> Tensor:
        normalisers, picked = all_gather(both.unsqueeze(0), self._group, 0).unbind(-1)
        return torch.stack([normalisers.logsumexp(0), picked.sum(0)], dim=-1)
