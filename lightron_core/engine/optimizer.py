"""What an optimizer is, and the state that the engine keeps for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightron_core.config.training import ParameterGroup, TrainingOptions
from lightron_core.engine.component import Component
from lightron_core.engine.context import Context
from lightron_core.engine.gradients import gradient_of
from lightron_core.engine.ledger import Entry, Ledger
from lightron_core.engine.registry import Registry
from lightron_core.engine.spikes import RecentNorms
from lightron_core.errors import LightronError, suggest
from lightron_core.parameters import name_matches
from lightron_core.torch_private import multiply_all


@dataclass(frozen=True)
class Update:
    """This rank's box of one parameter. All tensors have the box's shape, and may be empty."""

    entry: Entry
    weight: Tensor
    gradient: Tensor
    """Summed over all ranks, and clipped."""
    state: dict[str, Tensor]
    learning_rate: float
    weight_decay: float


class Optimizer(Component):
    """The base of every optimizer. The engine makes its state, and saves it on any layout."""

    reads_betas: ClassVar[bool] = False
    """It takes `training.betas` and `training.eps`."""
    inexact: ClassVar[bool] = False
    """It rounds on purpose, except in fp64, where `verify` can still prove a stack with it."""
    stored_state_dtype: ClassVar[torch.dtype | None] = None
    """Of its state for an fp32 weight. By default that is fp32 too."""
    kernel_operations: Sequence[tuple[Any, ...]] = ()
    """As a module's `operations`: the kernels to prove when a run starts."""

    def set_up(self, ctx: Context) -> None:
        """Called once, after the plugins have wrapped the model. It may ask for groups."""

    def state_names(self, entry: Entry) -> Sequence[str]:
        """The tensors that it keeps for `entry`. Each has that shape, and starts at zero."""
        return ()

    def update(self, ctx: Context, updates: Sequence[Update], count: int) -> None:
        """Change the weights and the state in place. `count` numbers their updates from 1.

        A tower sits out the steps without pictures, and then comes in a call of its own.
        """
        raise NotImplementedError


OPTIMIZERS = Registry("lightron.optimizers", Optimizer, "optimizer")


class OptimizerState:
    """An optimizer with its state for this rank's entries."""

    def __init__(self, ctx: Context, optimizer: Optimizer, training: TrainingOptions) -> None:
        self._ctx, self._optimizer = ctx, optimizer
        self._state: dict[Entry, dict[str, Tensor]] = {}
        self._groups = _find_groups(ctx.ledger, training.parameter_groups)
        self.updates = 0
        self.missed: Counter[str] = Counter()
        """By an entry's name: the updates that left it out, since their steps did not use it."""
        self.recent_norms = RecentNorms(training.skip_spikes)

    @property
    def operations(self) -> Sequence[tuple[Any, ...]]:
        return self._optimizer.kernel_operations

    def dtypes(self, entry: Entry) -> dict[str, torch.dtype]:
        """Of the tensors that are kept for `entry`, by name."""
        dtype = torch.promote_types(entry.parameter.dtype, torch.float32)
        if dtype == torch.float32:
            dtype = self._optimizer.stored_state_dtype or dtype
        return dict.fromkeys(self._optimizer.state_names(entry), dtype)

    def moments(self, entry: Entry) -> dict[str, Tensor]:
        if entry not in self._state:
            self._state[entry] = {
                name: torch.zeros_like(entry.tensor, dtype=dtype)
                for name, dtype in self.dtypes(entry).items()
            }
        return self._state[entry]

    @torch.no_grad()
    def apply(
        self, learning_rate: float, clip_factor: float, unused: Collection[Entry] = ()
    ) -> None:
        entries = [entry for entry in self._ctx.ledger.trained() if entry not in unused]
        # One that got no gradient takes zeros, as it would from a sum over ranks.
        gradients = [gradient_of(entry.tensor) for entry in entries]
        if gradients and clip_factor < 1:
            multiply_all(gradients, clip_factor)
        updates = [
            Update(
                entry,
                entry.tensor.detach(),
                gradient,
                self.moments(entry),
                *self._rate_and_decay(entry, learning_rate),
            )
            for entry, gradient in zip(entries, gradients, strict=True)
        ]
        self.updates += 1
        self.missed.update(entry.name for entry in unused)
        used = (entry for entry in self._ctx.ledger if entry.trainable and entry not in unused)
        for missed in sorted({self.missed[entry.name] for entry in used}):  # alike on all ranks
            alike = [each for each in updates if self.missed[each.entry.name] == missed]
            self._optimizer.update(self._ctx, alike, self.updates - missed)

    def _rate_and_decay(self, entry: Entry, rate: float) -> tuple[float, float]:
        training = self._ctx.config.training
        group = self._groups.get(entry)
        decay = training.weight_decay if len(entry.shape) >= 2 else 0.0
        if group and group.weight_decay is not None:
            decay = group.weight_decay
        if group and group.learning_rate is not None and rate:
            rate *= group.learning_rate / training.learning_rate
        return rate, decay


def _find_groups(ledger: Ledger, given: list[ParameterGroup]) -> dict[Entry, ParameterGroup]:
    trained = [entry for entry in ledger if entry.trainable]
    groups: dict[Entry, ParameterGroup] = {}
    for number, group in enumerate(given):
        place = f"training.parameter_groups[{number}]"
        free = set(trained) - set(groups)
        for pattern in group.patterns:
            matches = [entry for entry in trained if name_matches(entry.name, pattern)]
            if not matches:
                words = {word for entry in trained for word in entry.name.split(".")}
                hint = suggest(pattern, (word for word in words if not word.isdigit()))
                raise LightronError(f"{place}: {pattern!r} matches no trained parameter. {hint}")
            if free.isdisjoint(matches):
                raise LightronError(
                    f"{place}: earlier groups took all that {pattern!r} matches. Put it first."
                )
            groups |= {entry: group for entry in matches if entry in free}
    return groups
