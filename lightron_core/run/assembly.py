"""Puts a trainer together from a config: the stack, the model, the objective and the optimizer."""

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


def assemble(
    config: Config,
    source: ModelSource,
    device: torch.device,
    store: dist.Store | None = None,
    stack: Stack | None = None,
) -> Trainer[Model]:
    stack = stack or Stack(config.plugins)
    optimizer = OPTIMIZERS.make(config.optimizer, f"optimizer {config.optimizer.name}")
    model, warnings = build_model(config, source, device, stack)
    model.objective = make_objective(config)
    trainer = Trainer(config, stack, model, optimizer, device, store)
    if not any(entry.trainable for entry in trainer.ctx.ledger):
        raise LightronError("model.frozen: it leaves no parameter to train.")
    for key in ("betas", "eps"):
        is_set = getattr(config.training, key) != TrainingOptions.model_fields[key].default
        if is_set and not optimizer.reads_betas:
            warnings.append(f"training.{key} has no effect on {optimizer.name}")
    trainer.ctx.warnings += warnings
    return trainer
