"""The log-probabilities of given rows' targets, put together on every rank."""

import torch
from torch import Tensor

from lightron_core.batches import NO_TARGET, Row
from lightron_core.engine.trainer import Trainer
from lightron_core.model.base import Model
from lightron_core.model.precision import at_least_fp32
from lightron_core.model.prediction import Prediction
from lightron_core.run.world import World


def target_logprobs(trainer: Trainer[Model], world: World, rows: list[Row]) -> list[Tensor]:
    if not rows:
        return []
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
