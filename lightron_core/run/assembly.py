"""Puts a trainer together from a config: the stack, the model, the objective and the optimizer."""

from typing import Any

import torch
import torch.distributed as dist

from lightron_core.config import Config
from lightron_core.config.training import TrainingOptions
from lightron_core.engine.optimizer import OPTIMIZERS
from lightron_core.engine.stack import Stack
from lightron_core.engine.trainer import Trainer
from lightron_core.errors import LightronError
from lightron_core.loading.build import build_model
from lightron_core.loading.source import ModelSource
from lightron_core.model.base import Model
from lightron_core.model.objective import make_objective
from lightron_core.run.identity import has_same_plugins


def assemble(
    config: Config,
    source: ModelSource,
    device: torch.device,
    store: dist.Store | None = None,
    stack: Stack | None = None,
    manifest: dict[str, Any] | None = None,
) -> Trainer[Model]:
    """`manifest` is that of the run's newest checkpoint."""
    stack = stack or Stack(config.plugins)
    optimizer = OPTIMIZERS.make(config.optimizer, f"optimizer {config.optimizer.name}")
    model, warnings = build_model(config, source, device, stack)
    model.objective = make_objective(config)
    if (second := model.objective.second_model) and second.name is None:
        warnings += _switch_off_dropout(model)
    is_resumed = bool(manifest and has_same_plugins(manifest, stack))
    trainer = Trainer(config, stack, model, optimizer, device, store, is_resumed)
    if not any(entry.trainable for entry in trainer.ctx.ledger):
        raise LightronError("model.frozen: it leaves no parameter to train.")
    for key in ("betas", "eps"):
        is_set = getattr(config.training, key) != TrainingOptions.model_fields[key].default
        if is_set and not optimizer.reads_betas:
            warnings.append(f"training.{key} has no effect on {optimizer.name}")
    trainer.ctx.warnings += warnings + _frozen_new_tokens(trainer, source)
    return trainer


def _switch_off_dropout(model: Model) -> list[str]:
    """The reference has none, so with it the two would differ by noise from the first step on."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if ("drop" in name or (name == "p" and "Dropout" in type(module).__name__))
        if isinstance(value, float) and value
    ]
    for module, name in rates:
        setattr(module, name, 0.0)
    if not rates:
        return []
    return [f"the model's dropout is off, as {model.objective.name} compares it with a reference"]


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
