"""Puts a trainer together from a config: the stack, the model, the objective and the optimizer."""

import re
from typing import Any

import torch
import torch.distributed as dist

from lightron_core.config import Config
from lightron_core.config.training import TrainingOptions
from lightron_core.data.survey import settle_tower
from lightron_core.engine.context import Context
from lightron_core.engine.mesh import Mesh
from lightron_core.engine.optimizer import OPTIMIZERS
from lightron_core.engine.plugin import Summary
from lightron_core.engine.stack import Stack
from lightron_core.engine.trainer import Trainer
from lightron_core.errors import LightronError
from lightron_core.loading.build import build_model
from lightron_core.loading.source import ModelSource
from lightron_core.model.base import Model
from lightron_core.model.decoder import Decoder
from lightron_core.model.objective import make_objective
from lightron_core.released import posted_summary
from lightron_core.run.identity import has_same_plugins
from lightron_core.run.resuming import newest_manifest


class Assembly:
    """A trainer whose model is still on the meta device."""

    def __init__(self, trainer: Trainer[Model], summary: Summary) -> None:
        self.trainer, self._summary = trainer, summary

    @property
    def summary(self) -> Summary:
        return Summary(*posted_summary(self.ctx)) | self._summary

    @property
    def ctx(self) -> Context:
        return self.trainer.ctx

    @property
    def model(self) -> Model:
        return self.trainer.model


def assemble(
    config: Config,
    source: ModelSource,
    device: torch.device,
    store: dist.Store | None = None,
    stack: Stack | None = None,
    manifest: dict[str, Any] | None = None,
) -> Assembly:
    """Apply the stack to the model. `manifest` is that of the run's newest checkpoint."""
    stack = stack or Stack(config.plugins)
    optimizer = OPTIMIZERS.make(config.optimizer, f"optimizer {config.optimizer.name}")
    settle_tower(config, source, newest_manifest(config) if manifest is None else manifest)
    model, warnings = build_model(config.training, source, device, stack)
    model.train_for(make_objective(config.objective))
    if model.objective.head_labels and not isinstance(model, Decoder):
        raise model.objective.error("its head needs a model of one of Lightron's families.")
    if (second := model.objective.second_model) and second.name is None:
        warnings += _switch_off_dropout(
            model, f"{model.objective.name} compares it with a reference"
        )
    elif config.rollouts is not None:
        warnings += _switch_off_dropout(model, "its answers are sampled without any")
    is_resumed = bool(manifest and has_same_plugins(manifest, stack))
    trainer = Trainer(config, stack, model, optimizer, device, store, is_resumed)
    if not any(entry.trainable for entry in trainer.ctx.ledger):
        raise LightronError("model.frozen: it leaves no parameter to train.")
    for key in ("betas", "eps"):
        is_set = getattr(config.training, key) != TrainingOptions.model_fields[key].default
        if is_set and not optimizer.reads_betas:
            warnings.append(f"training.{key} has no effect on {optimizer.name}")
    warnings += _frozen_new_tokens(trainer, source)
    summary = Summary()
    for plugin in stack.plugins:
        summary |= plugin.summarise_set_up()
    facts = _idle_ranks(trainer.ctx.mesh, config.training.global_batch_size)
    return Assembly(trainer, summary | Summary(facts, warnings))


def _idle_ranks(mesh: Mesh, rows: int) -> dict[str, str]:
    sharers = len(mesh.ranks(mesh.splitting("rows")))
    advice = f"{sharers} ranks share out {rows} rows; raise global_batch_size"
    return {"idle": advice} if sharers > rows else {}


def _switch_off_dropout(model: Model, reason: str) -> list[str]:
    """With it, two passes that should agree would differ by noise from the first step on."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if (
            re.search("dropout|drop$|^drop_(prob|rate)", name)
            or (name == "p" and "Dropout" in type(module).__name__)
        )
        if isinstance(value, float) and value
    ]
    for module, name in rates:
        setattr(module, name, 0.0)
    return [f"the model's dropout is off, as {reason}"] if rates else []


def _frozen_new_tokens(trainer: Trainer[Model], source: ModelSource) -> list[str]:
    ends = [entry for entry in trainer.ctx.ledger if entry.dims == ("vocab", entry.dims[-1])]
    ends = [entry for entry in ends if not entry.declaration.added]
    frozen = [entry.name for entry in ends if not entry.trainable]
    if not frozen or not (source.options.new_tokens or source.has_grown):
        return []
    return [
        f"the new tokens' rows of {' and '.join(frozen)} are frozen, so they keep their first "
        "values. Name these in lora's `full`, or leave them out of model.frozen"
    ]
