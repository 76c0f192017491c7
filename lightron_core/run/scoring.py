"""Passes without gradients: given rows' log-probabilities, and the evaluation's loss."""

from typing import Any

import torch
from torch import Tensor

from lightron_core.batches import NO_TARGET, Row
from lightron_core.engine.step import Totals
from lightron_core.engine.trainer import CutShort, Trainer
from lightron_core.model.base import Model
from lightron_core.model.precision import at_least_fp32
from lightron_core.model.prediction import Prediction
from lightron_core.run.lines import evaluation_metrics
from lightron_core.run.reading import RankData
from lightron_core.run.world import World

_MICRO_BATCHES_AT_ONCE = 64  # they are all on the device together, and a stop waits for them


def target_logprobs(
    trainer: Trainer[Model], world: World, rows: list[Row], temperature: float | None = None
) -> list[Tensor]:
    mesh, training = trainer.ctx.mesh, trainer.ctx.config.training
    holders = len(mesh.ranks(mesh.splitting("rows")))
    count = _MICRO_BATCHES_AT_ONCE * training.micro_batch_size * holders
    parts = (rows[start : start + count] for start in range(0, len(rows), count))
    return [each for part in parts for each in _logprobs(trainer, world, part, temperature)]


def _logprobs(
    trainer: Trainer[Model], world: World, rows: list[Row], temperature: float | None
) -> list[Tensor]:
    mesh = trainer.ctx.mesh
    parts = trainer.deal(range(len(rows)))
    step = trainer.start_step(
        0, [[rows[index] for index in part] for part in parts], training=False
    )
    numbers = dict(zip(step.batches, parts, strict=True))
    reports = all(axis.coordinate(mesh.rank) == 0 for axis in mesh.splitting("weights"))
    found = []

    def collect(prediction: Prediction) -> None:
        batch = prediction.batch
        prediction.temperature = temperature or prediction.temperature
        values = prediction.logprobs.cpu()
        if reports:
            found.append((numbers[batch], torch.from_numpy(batch.places.index), values))

    trainer.predict(step, collect)
    trainer.ctx.activity.awaits_device = False
    dtype = at_least_fp32(trainer.ctx.dtype)
    whole = [torch.zeros(len(row["targets"]), dtype=dtype) for row in rows]
    for part, columns, values in (each for theirs in world.gather(found) for each in theirs):
        for number, row_values in zip(part, values, strict=False):
            real = columns < len(whole[number])
            whole[number][columns[real]] = row_values[real]
    return [each[row["targets"] != NO_TARGET] for each, row in zip(whole, rows, strict=True)]


def like_its_ids(row: Row, logprobs: Tensor) -> Tensor:
    """Unshifted. A full row lacks its example's last token, which is only a target."""
    is_target = torch.from_numpy(row["targets"] != NO_TARGET)
    unshifted = logprobs.new_zeros(len(is_target) + 1)
    unshifted[1:][is_target] = logprobs
    return unshifted if is_target[-1] else unshifted[:-1]


def evaluation_loss(
    trainer: Trainer[Model], data: RankData, number: int, may_stop: bool
) -> dict[str, Any]:
    """If it `may_stop`, a request to stop raises CutShort."""
    parts = data.evaluation_parts()
    by_source: dict[str, list[tuple[int, int, Totals]]] = {}
    for done, (name, numbers) in enumerate(parts, 1):
        step, totals = trainer.evaluate(number, data.evaluation_rows(numbers))
        by_source.setdefault(name, []).append((step.targets, step.count, totals))
        if may_stop and totals.stop and done < len(parts):
            raise CutShort
    return evaluation_metrics(trainer.model.objective, by_source)
