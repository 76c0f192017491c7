"""Three steps of training and an evaluation, observed on each rank and compared with a record."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightron_core.boxes import Box
from lightron_core.config import Config
from lightron_core.config.schema import ModelOptions
from lightron_core.engine.ledger import Entry
from lightron_core.engine.step import Step
from lightron_core.run.session import Session
from lightron_core.run.world import World
from lightron_core.verifying.rows import awkward_row
from lightron_core.verifying.slopes import SlopeCheck
from lightron_core.verifying.state import fault_of_state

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
class Record:
    scales: dict[Observed, float]
    """For each observation, the size that its errors are relative to."""
    slopes: tuple[float, str | None] | None
    """The result of the check by finite differences, if it ran."""


class _Run:
    def __init__(self, world: World, config: Config, trial: Trial) -> None:
        self._session = session = Session(world, config, trial.teacher)
        self.trainer = session.trainer
        if trial.real_data:
            session.load_data()
        session.start_afresh()
        world.gather(None)
        world.watchdog.watch_steps(session.ctx)
        made_up = partial(
            awkward_row, config, self.trainer.model.objective, session.source.vocab_size
        )
        self._read = None if trial.real_data else made_up

    def start(self, number: int, training: bool = True) -> Step:
        rows = self._session.training_rows(number, self._read)
        return self.trainer.start_step(number, rows, training)

    def observe(self) -> Iterator[tuple[int, str, Entry | None, Tensor]]:
        """Everything that must agree, in the order in which it is computed."""
        trainer, ledger = self.trainer, self.trainer.ctx.ledger
        numbers = {entry: number for number, entry in enumerate(ledger)}
        band = 2 * len(numbers) + 5  # each stage has its own range of `order`
        figure = partial(torch.tensor, dtype=torch.float64)

        yield from ((numbers[e], FIRST_WEIGHTS, e, e.tensor) for e in ledger.held())
        for number in range(1, STEPS + 1):
            step = self.start(number)
            trainer.run_passes(step)
            totals = trainer.totals(step)
            start = number * band
            yield start, f"loss of step {number}", None, figure(totals.loss)
            yield start + 1, f"auxiliary loss of step {number}", None, figure(totals.aux_loss)
            if names := trainer.model.objective.metrics:
                values = [totals.loss * step.count, *(float(totals.statistics[n]) for n in names)]
                yield start + 2, f"metrics of step {number}", None, figure(values)
            for entry in reversed(ledger.trained()):  # as backward meets them: the cause first
                gradient = entry.tensor.grad
                gradient = torch.zeros_like(entry.tensor) if gradient is None else gradient
                order = start + band - 2 - numbers[entry]
                yield order, f"gradient of step {number}", entry, gradient
            norm = figure(totals.grad_norm)
            yield start + band - 1, f"gradient norm of step {number}", None, norm
            trainer.update(step, totals)
        start = (STEPS + 1) * band
        yield from ((start + numbers[e], LAST_WEIGHTS, e, e.tensor) for e in ledger.held())
        step = self.start(STEPS + 1, training=False)
        trainer.run_passes(step)
        yield start + band, "loss of an evaluation", None, figure(trainer.totals(step).loss)


def record(world: World, config: Config, trial: Trial) -> Record:
    """Run as the one process, and leave each observation in a file."""
    run = _Run(world, config, trial)
    scales: dict[Observed, float] = {}
    for _, stage, entry, tensor in run.observe():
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
    if config.training.precision != "fp64" or run.trainer.ctx.stack.inexact:
        return Record(scales, None)
    return Record(scales, SlopeCheck(run.trainer, partial(run.start, STEPS + 1)).run())


def compare(world: World, config: Config, trial: Trial, record: Record) -> list[Difference]:
    found = []
    lengths: dict[tuple[str, Box], float] = {}
    run = _Run(world, config, trial)
    for order, stage, entry, tensor in run.observe():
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
    if cause := fault_of_state(run.trainer, world):
        found.append(Difference(order + 1, world.rank, "state for a save", None, math.inf, cause))
    return found


def _norm_of_parts(lengths_by_rank: list[dict[tuple[str, Box], float]]) -> Tensor:
    """The norm of the stack's own gradients, with each part counted once.

    In bf16 the reported norm is held to this. How far one process's norm is from fp64's is luck.
    """
    parts = {part: length for lengths in lengths_by_rank for part, length in lengths.items()}
    return torch.tensor(math.hypot(*parts.values()), dtype=torch.float64)
