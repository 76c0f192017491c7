"""Expert parallelism: each rank holds some of the experts, and tokens travel to them.

It adds no ranks. It takes those that already split rows or the sequence, which hold different
tokens, and so turns a sum of expert gradients into an exchange of tokens:

    [own tokens, sorted by expert]  -> all-to-all ->  [all ranks' tokens for the own experts]
    [their outputs]                 <- all-to-all <-  the own experts

The counts go first, since no rank knows how many tokens it will get. A rank that receives no tokens
still takes part in the exchange. Each rank's experts are served in rounds, so that one round's
tokens travel while another's are computed, and the last ones return while a shared expert runs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from lightron_core.api import Options
from lightron_core.api.family import Decoder, Experts, read_counts
from lightron_core.api.parallel import (
    Context,
    Layout,
    Plugin,
    Trait,
    even_share,
    has_values,
    hookimpl,
    overlapped,
    seams,
    start_all_to_all,
)

T = TypeVar("T")


class EpOptions(Options):
    size: PositiveInt | None = None
    """Ranks that share out the experts: a divisor of those that split tokens, by default all."""
    rounds: PositiveInt = 4
    """A rank's experts get their tokens in this many rounds, to compute while others travel."""


class ExpertParallel(Plugin):
    """Deal out the experts of a mixture; send tokens to them."""

    options_model = EpOptions
    options: EpOptions
    does = (Trait.CUTS_WEIGHTS,)
    follows = (Trait.CHANGES_MODEL,)
    needs_seams = True
    reads_declarations = True
    handles_shared_prompts = True

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.fold_axis(self, self.options.size)

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        axes = ctx.mesh.folded[self.name]
        count = model.spec.experts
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
        rounds = min(self.options.rounds, *self._held) if group.size > 1 else 1
        self._rounds = [[_part(share, rounds, n) for share in shares] for n in range(rounds)]
        """For each round, each rank's experts."""
        for entry in ctx.ledger:
            if "experts" in entry.dims:
                entry.cut(entry.dims.index("experts"), shares[group.index], over=axes)
        for experts in model.modules_of(Experts):
            seams.dispatch.wrap(experts, partial(self._dispatch, experts), by=self)

    def _dispatch(
        self, experts: Experts, inner: Callable[..., Tensor], tokens: Tensor, counts: Tensor
    ) -> Tensor:
        group = self._group
        own = self._held[self._group.index]
        arriving = counts.new_empty(group.size, own)
        group.all_to_all(arriving, counts, [own] * group.size, self._held, "statistics").wait()
        sent, taken = _read_both(counts, arriving, len(tokens))
        first = sum(self._held[: group.index])
        local = [
            range(r[group.index].start - first, r[group.index].stop - first) for r in self._rounds
        ]
        sends = [[sum(sent[n] for n in share) for share in shares] for shares in self._rounds]
        takes = [
            [sum(taken[rank * own + n] for n in part) for rank in range(group.size)]
            for part in local
        ]
        parts = tokens.split(_by_rank(sends))
        rounds = len(self._rounds)
        outputs = overlapped(
            rounds,
            fetch=lambda n: start_all_to_all(
                torch.cat(parts[n::rounds]), group, sends[n], takes[n]
            ),
            compute=lambda n, received: _compute(inner, received, arriving, local[n]),
            send=lambda n, results: start_all_to_all(results, group, takes[n], sends[n]),
            meanwhile=experts.run_meanwhile,
        )
        return torch.cat(_by_rank([each.split(n) for each, n in zip(outputs, sends, strict=True)]))


def _read_both(counts: Tensor, arriving: Tensor, tokens: int) -> tuple[list[int], list[int]]:
    """On the host, which so waits for the device only once in a layer."""
    if not has_values(counts):  # `read_counts` then takes all loads to be even
        return read_counts(counts, tokens), read_counts(
            arriving, tokens * arriving.numel() // len(counts)
        )
    both = torch.cat([counts, arriving.flatten()]).tolist()
    return both[: len(counts)], both[len(counts) :]


def _compute(inner: Callable[..., Tensor], tokens: Tensor, arriving: Tensor, part: range) -> Tensor:
    """Apply this rank's experts `part`. `arriving` has the counts, as [ranks, own experts]."""
    counts = torch.zeros_like(arriving)
    counts[:, part.start : part.stop] = arriving[:, part.start : part.stop]
    # The tokens come sorted by rank, and then by expert; the experts want it the other way round.
    labels = torch.arange(counts.shape[1], device=counts.device).repeat(len(counts))
    order = labels.repeat_interleave(counts.flatten(), output_size=len(tokens)).argsort(stable=True)
    return inner(tokens.index_select(0, order), counts.sum(0)).index_select(0, order.argsort())


def _part(share: range, parts: int, index: int) -> range:
    part = even_share(len(share), parts, index)
    return share[part.start : part.stop]


def _by_rank(rounds: Sequence[Sequence[T]]) -> list[T]:
    """From [round][rank] to the order of the experts."""
    return [item for of_a_rank in zip(*rounds, strict=True) for item in of_a_rank]
