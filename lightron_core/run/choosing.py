"""What a run chooses by its hardware: the precision, the kernels, and plugins that pay off.

All ranks choose alike, or copies of a weight would be computed with different roundings.
"""

from collections.abc import Mapping
from typing import Any

import torch

from lightron_core.config import Config
from lightron_core.config.schema import PluginChoice
from lightron_core.engine.plugin import Plugin
from lightron_core.engine.stack import PLUGINS, Stack, hooks_of
from lightron_core.engine.trainer import Trainer
from lightron_core.model import gpu
from lightron_core.model.base import Model
from lightron_core.model.compiling import uses_inductor
from lightron_core.model.kernels import Choice, choose_for
from lightron_core.run.machine import cpu_has_bf16
from lightron_core.run.world import World


def with_precision(
    world: World, config: Config, device: torch.device, manifest: Mapping[str, Any]
) -> Config:
    """`config` with a precision for `auto`. `manifest` is that of the run's newest checkpoint."""
    if config.training.precision != "auto":
        return config
    if device.type == "cpu":
        # A manifest without the key is from a release in which `auto` meant fp32 on a CPU.
        asked = manifest.get("config", {}).get("training", {}).get("precision", "bf16")
        takes_bf16 = cpu_has_bf16() and manifest.get("precision", asked) == "bf16"
    else:
        takes_bf16 = gpu.has_bf16(device)
    precision = "bf16" if all(world.gather(takes_bf16)) else "fp32"
    training = config.training.model_copy(update={"precision": precision})
    return config.model_copy(update={"training": training})


def choose_kernels(trainer: Trainer[Model]) -> dict[str, Choice]:
    """On this rank. Each kernel proves itself first."""
    ctx = trainer.ctx
    if ctx.dtype != torch.bfloat16 or (
        ctx.device.type == "cpu" and not uses_inductor(trainer.model)
    ):
        return {}
    return choose_for(trainer.model, ctx.device, trainer.optimizer)


def auto_plugins(config: Config, listed: list[Plugin]) -> list[Plugin]:
    """Those of `training.auto_plugins` that the stack does not have already."""
    plugins = []
    for index, name in enumerate(dict.fromkeys(config.training.auto_plugins)):
        plugin = PLUGINS.make(PluginChoice.model_validate(name), f"training.auto_plugins[{index}]")
        kind = type(plugin)
        if kind.pays_off is Plugin.pays_off or hooks_of(kind) != ["wrap_model"]:
            raise plugin.error(f"{name} cannot join a run by itself. List it in `plugins`.")
        if not any(isinstance(each, kind) for each in listed):
            plugins.append(plugin)
    return plugins


def join_where_they_pay(
    world: World, trainer: Trainer[Model], plugins: list[Plugin], steps: int
) -> None:
    """Apply each of `plugins` that pays off on every rank, over the `steps` that are left."""
    ctx, model = trainer.ctx, trainer.model
    training = ctx.config.training
    tokens = steps * training.global_batch_size * training.seq_length
    flops = tokens * model.flops_per_token(training.seq_length) / world.size
    for plugin in plugins:
        with world.watchdog.long_task():
            pays_off = plugin.pays_off(ctx, model, flops)
        if all(world.gather(pays_off)):
            Stack([], plugin).wrap_model(ctx=ctx, model=model)
            ctx.facts[plugin.name] = "on, since it pays here; see training.auto_plugins"
