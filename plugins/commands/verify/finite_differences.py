"""Checks gradients against finite differences, which finds a wrong backward pass on both sides."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightron_core.api.family import Model
from lightron_core.api.parallel import Entry, Plugin, Step, seams
from lightron_core.api.tools import Trainer

TOLERANCE = 1e-4
# A step may cross a kink, such as a router's choice, or drown in rounding. One must agree.
_STEP_SIZES = (1e-6, 1e-8, 1e-4)


class FiniteDifferences(Plugin):
    """For one process in fp64. `passes` runs the same step's forward and backward each time."""

    def __init__(self, trainer: Trainer[Model], passes: Callable[[], Step]) -> None:
        super().__init__("finite differences", "verify", None)
        self._trainer, self._passes = trainer, passes
        self._constants: dict[int, Tensor] = {}
        seams.stop_gradient.replace(trainer.model, self._as_at_first, by=self)
        entries = trainer.ctx.ledger.trained()
        generator = torch.Generator().manual_seed(0)
        self._directions = {entry: _direction(entry, generator) for entry in entries}
        self._loss()
        self._derivatives = {
            entry: 0.0
            if entry.tensor.grad is None
            else float((entry.tensor.grad * direction).sum())
            for entry, direction in self._directions.items()
        }

    def run(self) -> tuple[float, str | None]:
        """The relative error and, if it is too large, the last parameter that shows it."""
        entries = list(self._directions)
        if (error := self._error(entries)) <= TOLERANCE:
            return error, None
        while half := len(entries) // 2:
            entries = entries[half:] if self._error(entries[half:]) > TOLERANCE else entries[:half]
        return error, entries[0].name

    def _error(self, entries: list[Entry]) -> float:
        expected = sum(self._derivatives[entry] for entry in entries)
        scale = max(sum(derivative**2 for derivative in self._derivatives.values()) ** 0.5, 1e-4)
        errors = []
        for size in _STEP_SIZES:
            derivative = (self._loss_at(entries, size) - self._loss_at(entries, -size)) / (2 * size)
            errors.append(abs(derivative - expected) / scale)
            if errors[-1] <= TOLERANCE:
                break
        return min(errors)

    def _loss_at(self, entries: list[Entry], distance: float) -> float:
        for entry in entries:
            entry.tensor.detach().add_(self._directions[entry], alpha=distance)
        loss = self._loss()
        for entry in entries:
            entry.tensor.detach().sub_(self._directions[entry], alpha=distance)
        return loss

    def _as_at_first(self, values: Tensor) -> Tensor:
        """What has no gradient must not move with the weights either."""
        self._calls += 1
        return self._constants.setdefault(self._calls, values.detach())

    def _loss(self) -> float:
        self._trainer.drop_gradients()
        self._calls = 0
        totals = self._trainer.totals(self._passes())
        return totals.loss + totals.aux_loss


def _direction(entry: Entry, generator: torch.Generator) -> Tensor:
    direction = torch.randn(entry.tensor.shape, generator=generator) / 10
    for owner, _ in entry.homes:  # looking up the padding token gives no gradient, on purpose
        padding = getattr(owner, "frozen_id", getattr(owner, "padding_idx", None))
        if padding is not None:
            direction[padding] = 0
    return direction.to(entry.tensor)
