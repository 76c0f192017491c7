"""What a model says of a micro-batch, for objectives. It is the same under every stack."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from lightron_core.batches import EXAMPLE_START, NO_TARGET, PADDING, Batch, to_device
from lightron_core.engine.collectives import all_reduce, copy_to
from lightron_core.engine.group import Group
from lightron_core.model.precision import at_least_fp32
from lightron_core.released import ReleasedPrediction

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

    def cross_entropy(self, may_defer: bool) -> Tensor: ...
    def normalisers_and_targets(self, temperature: float = 1) -> Tensor: ...
    def map(self, function: Callable[..., Tensor], others: tuple[FrozenLogits, ...]) -> Tensor: ...
    def frozen(self) -> FrozenLogits: ...
    def own_slice(self) -> tuple[Tensor, int]: ...


class Prediction(ReleasedPrediction):
    """Its tensors are [rows, this rank's tokens], differentiable, and 0 without a target."""

    def __init__(
        self,
        batch: Batch,
        logits: Logits,
        row_holders: Group | None,
        observed: Any,
        stop_gradient: Callable[[Tensor], Tensor] = Tensor.detach,
    ) -> None:
        self.batch = batch
        """The micro-batch. `batch[name]` is a field that the objective has asked for."""
        self.observed = observed
        """What the objective's `observe` kept of the second model, for this micro-batch."""
        self.temperature = 1.0
        """Of `logprobs` and `log_normalisers`."""
        self._logits, self._row_holders = logits, row_holders
        self._stop_gradient = stop_gradient

    @property
    def is_target(self) -> Tensor:
        return self.batch["targets"] != NO_TARGET

    @property
    def opens_example(self) -> Tensor:
        """For a loss over examples: True at one token of each, to sum its loss once."""
        return self.batch.opens_example

    def cross_entropy(self, is_loss: bool = False) -> Tensor:
        """The sum over the targets. It is a quarter less work than summing `logprobs`.

        `is_loss` changes no result. To save memory with it, call `deferred_cross_entropy`.
        """
        return self._logits.cross_entropy(may_defer=False)

    def deferred_cross_entropy(self) -> Tensor:
        """`cross_entropy`, for returning as the loss unchanged: it may be NaN until backward.

        The logits are then made only in backward, and the head's gradient needs no buffer.
        """
        return self._logits.cross_entropy(may_defer=True)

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

        It is given a few targets at a time, as logits of [targets, this rank's slice of the
        vocabulary] in fp32 or better. It returns [targets, 1], from `Vocabulary`'s reductions.
        Tokens that a teacher lacks are left out of both.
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

    @cached_property
    def last_scores(self) -> Tensor:
        """With `head_labels`, [rows, tokens, labels]: 0 but at the last token of each document."""
        scores, places = cast(Any, self._logits).scores(), self.batch.places
        is_last = np.diff(places.whole.document, append=PADDING)[:, places.index] != 0
        return (
            scores.to(at_least_fp32(scores.dtype))
            * to_device(torch.from_numpy(is_last), scores.device)[..., None]
        )

    def own_logits(self) -> tuple[Tensor, int]:
        """For sampling: [targets, this rank's slice of the vocabulary], and where that begins."""
        return self._logits.own_slice()

    def total(self, values: Tensor, over: str = "document") -> Tensor:
        """At each token, the sum of `values` over its "document" or "example", whoever holds it."""
        places = self.batch.places
        documents = to_device(torch.from_numpy(places.document.clip(min=0)), values.device)
        starts = documents if over == "document" else self.batch[EXAMPLE_START]
        values = values * (self.batch["positions"] != PADDING)
        sums = values.new_zeros(len(values), len(places.whole.index)).scatter_add(1, starts, values)
        if holders := self._row_holders:
            sums = copy_to(all_reduce(sums, holders), holders)
        return sums.gather(1, starts)

    def constant(self, values: Tensor) -> Tensor:
        """`values.detach()`, in a way that lets `verify` check the gradient that remains."""
        return self._stop_gradient(values)

    @cached_property
    def _scores(self) -> Tensor:
        if self.temperature == 1:  # a family's own logits need know no other
            return self._logits.normalisers_and_targets()
        return self._logits.normalisers_and_targets(self.temperature)

    def _spread(self, values: Tensor) -> Tensor:
        targets = self.batch["targets"]
        spread = values.new_zeros(targets.numel())
        return spread.index_copy(0, self.batch.scored, values).view_as(targets)
