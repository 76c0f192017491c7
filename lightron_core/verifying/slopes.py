"""Checks gradients against finite differences, which finds a wrong backward pass on both sides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightron_core.engine.ledger import Entry
from lightron_core.engine.step import Step
from lightron_core.engine.trainer import Trainer
from lightron_core.model.base import Model
from lightron_core.model.prediction import CONSTANTS

TOLERANCE = 1e-4
# A step may cross a kink, such as a router's choice, or drown in rounding. One must agree.
_STEP_SIZES = (1e-6, 1e-8, 1e-4)


class SlopeCheck:
    """For one process in fp64. `start` makes the same training step each time."""

    def __init__(self, trainer: Trainer[Model], start: Callable[[], Step]) -> None:
        self._trainer, self._start = trainer, start
        self._constants: dict[int, dict[int, Any]] = {}
        entries = trainer.ctx.ledger.trained()
        generator = torch.Generator().manual_seed(0)
        self._directions = {entry: _direction(entry, generator) for entry in entries}
        self._loss()
        self._slopes = {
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
        expected = sum(self._slopes[entry] for entry in entries)
        scale = max(sum(slope**2 for slope in self._slopes.values()) ** 0.5, 1e-4)
        errors = []
        for size in _STEP_SIZES:
            slope = (self._loss_at(entries, size) - self._loss_at(entries, -size)) / (2 * size)
            errors.append(abs(slope - expected) / scale)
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

    def _loss(self) -> float:
        for entry in self._directions:
            entry.tensor.grad = None
        step = self._start()
        for index, batch in enumerate(step.batches):
            batch.extras[CONSTANTS] = self._constants.setdefault(index, {})
        self._trainer.compute(step)
        totals = self._trainer.totals(step)
        return totals.loss + totals.aux_loss


def _direction(entry: Entry, generator: torch.Generator) -> Tensor:
    direction = torch.randn(entry.tensor.shape, generator=generator) / 10
    for owner, _ in entry.homes:  # looking up the padding token gives no gradient, on purpose
        padding = getattr(owner, "frozen_id", getattr(owner, "padding_idx", None))
        if padding is not None:
            direction[padding] = 0
    return direction.to(entry.tensor)
