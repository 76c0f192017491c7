"""Three steps of training and an evaluation, observed on each rank and compared with a record."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightron_core import Config
from lightron_core.api import event
from lightron_core.api.parallel import Box, Entry, Step
from lightron_core.api.sampling import rollouts_of
from lightron_core.api.tools import ModelOptions, RankData, RankModels, World, fault_of_state
from lightron_plugins.commands.verify.answers import Answers
from lightron_plugins.commands.verify.finite_differences import FiniteDifferences
from lightron_plugins.commands.verify.rows import awkward_row

STEPS = 3
FIRST_WEIGHTS = "initial weights"
LAST_WEIGHTS = f"weights after {STEPS} updates"
Observed = tuple[str, str | None]
"""A stage, and the name of a parameter if it has one value for each."""


@dataclass(frozen=True)
class Trial:
    """What both sides share."""

    folder: Path
    real_data: bool
    teacher: ModelOptions | None
    by_length: bool
    """Errors are lengths of whole differences, not their largest element: bf16 has outliers."""
    is_exact: bool
    """Neither bf16 nor a plugin rounds."""

    def save(self, what: Observed, tensor: Tensor) -> None:
        np.save(self._file(what), tensor.numpy())

    def load(self, what: Observed) -> Tensor:
        """It is mapped, so that a rank reads only its own part."""
        return torch.from_numpy(np.load(self._file(what), mmap_mode="c"))

    def _file(self, what: Observed) -> Path:
        return self.folder / "{} {}.npy".format(*what)

    def size(self, tensor: Tensor) -> float:
        order = 2 if self.by_length else math.inf
        return float(torch.linalg.vector_norm(tensor.double(), order)) if tensor.numel() else 0.0


@dataclass(frozen=True, order=True)
class Difference:
    order: int
    rank: int
    stage: str
    tensor: str | None
    error: float
    """Relative to the size of the value or, for weights, of the update."""
    cause: str = ""
    """For a fault that is no difference from the record."""


@dataclass(frozen=True)
class Recording:
    scales: dict[Observed, float]
    """For each observation, the size that its errors are relative to."""
    finite_differences: tuple[float, str | None] | None
    """The result of the check by finite differences, if it ran."""


Observer = Callable[[int, str, Entry | None, Tensor], None]
"""Is told an observation's order, its stage, its parameter if it has one, and its value."""


class Trajectory:
    """It drives the trainer as the training loop does, and watches it by its events."""

    def __init__(self, world: World, config: Config, trial: Trial) -> None:
        models = RankModels(world, config, trial.teacher)
        self.trainer, self._config = models.trainer, config
        rollouts = rollouts_of(config)
        self._data = RankData(world, config, models) if trial.real_data and not rollouts else None
        self._vocab, self._is_exact = models.source.vocab_size, trial.is_exact
        self._processor = models.source.processor if models.source.has_tower else None
        self._numbers = {entry: number for number, entry in enumerate(self.trainer.ctx.ledger)}
        self._band = 2 * len(self._numbers) + 5  # each stage has its own range of `order`
        models.start_afresh()
        # In bf16, rounding alone makes two layouts draw other tokens.
        self._answers = None
        if rollouts and not trial.by_length:
            self._answers = Answers(world, self.trainer, self._vocab, rollouts.options)
        world.gather(None)
        world.watchdog.watch_steps(self.trainer.ctx.activity)

    def rows(self, number: int) -> Any:
        """This rank's micro-batches of a step."""
        if self._data:
            return self._data.training_rows(number)
        size = self._config.training.global_batch_size
        objective = self.trainer.model.objective
        # A repeated token repeats its rounding, and one flipped route then looks like several.
        shares = self._is_exact or not objective.is_cross_entropy
        made_up = partial(
            awkward_row, self._config, objective, self._vocab, shares, self._processor
        )
        parts = self.trainer.deal(range((number - 1) * size, number * size))
        return [list(map(made_up, part)) for part in parts]

    def passes(self, number: int) -> Step:
        size = self._config.training.global_batch_size
        return self.trainer.forward_backward(number, self.rows(number), size)

    def run(self, observe: Observer, is_record: bool = False) -> None:
        """Show `observe` everything that must agree."""
        trainer, numbers, band = self.trainer, self._numbers, self._band
        scalar = partial(torch.tensor, dtype=torch.float64)
        self._observe = observe
        trainer.stack.listen(self)
        for entry in trainer.ctx.ledger.held():
            observe(numbers[entry], FIRST_WEIGHTS, entry, entry.values())
        for number in range(1, STEPS + 1):
            size = self._config.training.global_batch_size
            step, totals = trainer.train_step(number, self.rows(number), size)
            start = number * band
            observe(start, f"loss of step {number}", None, scalar(totals.loss))
            observe(start + 1, f"auxiliary loss of step {number}", None, scalar(totals.aux_loss))
            if names := trainer.model.objective.metrics:
                values = [totals.loss * step.count, *(float(totals.statistics[n]) for n in names)]
                observe(start + 2, f"metrics of step {number}", None, scalar(values))
            norm = scalar(totals.grad_norm)
            observe(start + band - 1, f"gradient norm of step {number}", None, norm)
        start = (STEPS + 1) * band
        for entry in trainer.ctx.ledger.held():
            observe(start + numbers[entry], LAST_WEIGHTS, entry, entry.values())
        _, totals = trainer.evaluate(STEPS + 1, self.rows(STEPS + 1))
        observe(start + band, "loss of an evaluation", None, scalar(totals.loss))
        if self._answers:  # a stack's sampler is held to one process's training pass
            ids, logprobs = self._answers.sample(by_trainer=is_record)
            observe(start + band + 1, "sampled tokens", None, ids)
            observe(start + band + 2, "sampler's log-probabilities", None, logprobs)

    @event(trylast=True)  # after whatever a plugin does to them
    def before_update(self, step: Step) -> None:
        for entry in self.trainer.ctx.ledger.trained():
            gradient = entry.tensor.grad
            gradient = torch.zeros_like(entry.tensor) if gradient is None else gradient
            # Ordered as backward meets them, so that the first to differ is the cause.
            order = (step.number + 1) * self._band - 2 - self._numbers[entry]
            self._observe(order, f"gradient of step {step.number}", entry, gradient)


def record(world: World, config: Config, trial: Trial) -> Recording:
    """Run as the one process, and leave each observation in a file."""
    trajectory = Trajectory(world, config, trial)
    scales: dict[Observed, float] = {}

    def keep(_: int, stage: str, entry: Entry | None, tensor: Tensor) -> None:
        name = entry.name if entry else None
        tensor = tensor.detach().cpu()
        scale = trial.size(tensor)
        if stage == LAST_WEIGHTS:
            update = trial.size(tensor - trial.load((FIRST_WEIGHTS, name)))
            # Or rounding would count: the weight's own, or that of a gradient which should be zero.
            least = trial.size(torch.full_like(tensor, config.training.learning_rate))
            scale = max(update, scale / 100, least / 100)
        trial.save((stage, name), tensor)
        scales[stage, name] = scale

    trajectory.run(keep, is_record=True)
    if config.training.precision != "fp64" or trajectory.trainer.stack.inexact:
        return Recording(scales, None)
    check = FiniteDifferences(trajectory.trainer, partial(trajectory.passes, STEPS + 1))
    return Recording(scales, check.run())


def compare(world: World, config: Config, trial: Trial, record: Recording) -> list[Difference]:
    found = []
    lengths: dict[tuple[str, Box], float] = {}
    trajectory = Trajectory(world, config, trial)

    def measure(order: int, stage: str, entry: Entry | None, tensor: Tensor) -> None:
        name = entry.name if entry else None
        error = math.inf
        if (scale := record.scales.get((stage, name))) is not None:
            if stage.startswith("gradient of"):
                # One that is zero in exact arithmetic, as a key bias's, is all rounding.
                norm = record.scales[stage.replace("of", "norm of"), None]
                scale = max(scale, (1e-2 if trial.by_length else 1e-4) * norm)
            expected = trial.load((stage, name))
            expected = expected[entry.box.slices] if entry else expected
            if trial.by_length and entry and stage.startswith("gradient of"):
                lengths[entry.name, entry.box] = trial.size(tensor)
            if trial.by_length and stage.startswith("gradient norm"):
                expected = _norm_of_parts(world.gather(lengths))
            if expected.shape == tensor.shape:
                error = trial.size(tensor.detach().cpu() - expected) / (scale or 1.0)
        error = math.inf if math.isnan(error) else error
        found.append(Difference(order, world.rank, stage, name, error))

    trajectory.run(measure)
    if cause := fault_of_state(trajectory.trainer, world.gather):
        last = found[-1].order + 1
        found.append(Difference(last, world.rank, "state for a save", None, math.inf, cause))
    return found


def _norm_of_parts(lengths_by_rank: list[dict[tuple[str, Box], float]]) -> Tensor:
    """The norm of the stack's own gradients, with each part counted once.

    In bf16 the reported norm is held to this. How far one process's norm is from fp64's is luck.
    """
    parts = {part: length for lengths in lengths_by_rank for part, length in lengths.items()}
    return torch.tensor(math.hypot(*parts.values()), dtype=torch.float64)
