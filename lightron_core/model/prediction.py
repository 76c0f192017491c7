"""What a model says of a micro-batch, for objectives. It is the same under every stack."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from lightron_core.batches import LOSS_SLOPE, NO_TARGET, PADDING, PAIR_START, SIDE, Batch, to_device
from lightron_core.engine.collectives import all_reduce, copy_to
from lightron_core.engine.group import Group

CONSTANTS = "constants"
"""The key in a batch's extras under which `verify` has `Prediction.constant` remember values."""
ABSENT = -1e9
"""The logit of a token that a padded teacher lacks. It is finite, so that 0 times it is 0."""


class Vocabulary:
    """Differentiable reductions over the whole vocabulary, of which a rank may hold a slice.

    Each takes [tokens, this rank's slice] and gives [tokens, 1].
    """

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)

    def logsumexp(self, values: Tensor) -> Tensor:
        return values.logsumexp(-1, keepdim=True)


class FrozenLogits(Protocol):
    """Logits without a gradient, made when they are needed."""

    def piece(self, targets: slice) -> Tensor: ...


class Logits(Protocol):
    """The logits of the tokens that have a target, in order. They need never exist all at once."""

    def cross_entropy(self, slope: float | None) -> Tensor: ...
    def normalisers_and_targets(self) -> Tensor: ...
    def map(self, function: Callable[..., Tensor], others: tuple[FrozenLogits, ...]) -> Tensor: ...
    def frozen(self) -> FrozenLogits: ...


class Prediction:
    """Its tensors are [rows, this rank's tokens], differentiable, and 0 without a target."""

    def __init__(self, batch: Batch, logits: Logits, row_holders: Group | None, observed: Any):
        self.batch = batch
        self.observed = observed
        """What the objective's `observe` kept of the second model, for this micro-batch."""
        self._logits, self._row_holders = logits, row_holders
        self._constants = 0

    @property
    def is_target(self) -> Tensor:
        return self.batch["targets"] != NO_TARGET

    @property
    def opens_pair(self) -> Tensor:
        """True at one token of each pair. A pair's loss is summed there, so it counts once."""
        return (self.batch["positions"] == 0) & (self.batch[SIDE] == 0)

    def cross_entropy(self, is_loss: bool = False) -> Tensor:
        """The sum over the targets. It is a quarter less work than summing `logprobs`.

        `is_loss` promises that it is returned as the loss unchanged. The head's gradient then
        needs no buffer of its own.
        """
        return self._logits.cross_entropy(self.batch.extras.get(LOSS_SLOPE) if is_loss else None)

    @cached_property
    def logprobs(self) -> Tensor:
        """Each target's log-probability."""
        return self._spread(self._scores[:, 1] - self._scores[:, 0])

    @cached_property
    def log_normalisers(self) -> Tensor:
        """The log-sum-exp of each target's logits."""
        return self._spread(self._scores[:, 0])

    def map_logits(self, function: Callable[..., Tensor], *others: FrozenLogits) -> Tensor:
        """One number for each target: `function(vocabulary, logits, *other logits)`.

        It is given a few targets at a time, as [tokens, this rank's slice of the vocabulary], and
        must end in `Vocabulary`'s reductions. Tokens that a teacher lacks are left out of both.
        """
        padded = [n for n, other in enumerate(others) if getattr(other, "is_padded", False)]

        def on_shared_tokens(vocabulary: Vocabulary, logits: Tensor, *theirs: Tensor) -> Tensor:
            for number in padded:
                logits = logits.masked_fill(theirs[number] == ABSENT, ABSENT)
            return function(vocabulary, logits, *theirs)

        return self._spread(self._logits.map(on_shared_tokens, others))

    def frozen_logits(self) -> FrozenLogits:
        """For a second model: its logits, for `map_logits`, at the cost of one vector a token."""
        return self._logits.frozen()

    def total(self, values: Tensor, over: Literal["document", "pair"] = "document") -> Tensor:
        """At each token, the sum of `values` over its whole document or pair, whoever holds it."""
        places = self.batch.places
        documents = to_device(torch.from_numpy(places.document.clip(min=0)), values.device)
        starts = self.batch[PAIR_START] if over == "pair" else documents
        values = values * (self.batch["positions"] != PADDING)
        sums = values.new_zeros(len(values), len(places.whole.index)).scatter_add(1, starts, values)
        if holders := self._row_holders:
            sums = copy_to(all_reduce(sums, holders), holders)
        return sums.gather(1, starts)

    def constant(self, values: Tensor) -> Tensor:
        """`values.detach()`, in a way that lets `verify` check the gradient that remains."""
        remembered = self.batch.extras.get(CONSTANTS, {})
        self._constants += 1
        return remembered.setdefault(self._constants, values.detach())

    @cached_property
    def _scores(self) -> Tensor:
        return self._logits.normalisers_and_targets()

    def _spread(self, values: Tensor) -> Tensor:
        targets = self.batch["targets"]
        spread = values.new_zeros(targets.numel())
        return spread.index_copy(0, self.batch.extras["scored"], values).view_as(targets)
