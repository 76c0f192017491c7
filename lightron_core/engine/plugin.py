"""What a plugin is, and the words in which it describes itself."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveInt
from torch import Tensor

from lightron_core.config.options import Options
from lightron_core.engine.component import Component
from lightron_core.engine.exports import Export
from lightron_core.engine.group import Group

if TYPE_CHECKING:
    from lightron_core.engine.context import Context


class Trait:
    """What plugins do. A trait is any string; these are the ones that have a meaning already."""

    CHANGES_MODEL = "changes the model"
    """It is part of what is computed, so `verify` and a resume keep it."""
    CUTS_WEIGHTS = "cuts weights"
    CUTS_LAYERS = "cuts layers"
    WRAPS_EXCHANGE = "wraps the attention exchange"
    REPLACES_KERNEL = "replaces the attention kernel"
    SHARDS_STATE = "shards the optimizer's tensors"
    KEEPS_REPLICAS = "keeps replicas that differ"
    SUMS_GRADIENTS = "sums gradients"
    ONLY_WATCHES = "only watches the step"
    """Its `schedule_step` wrapper leaves gradients alone, so their sums may start during it."""
    ROUNDS_FORWARD = "rounds the forward pass"
    """It is inexact from the first loss on."""


class AxisOptions(Options):
    """The options of a plugin that has an axis."""

    size: PositiveInt | None = None
    """Ranks along this axis. One plugin may leave it out and takes the ranks that remain."""


class Plugin(Component):
    """The base of every plugin. Mark the hooks that it implements with `@hookimpl`."""

    does: ClassVar[Collection[str]] = ()
    follows: ClassVar[Collection[str]] = ()
    """It must come after every other plugin that does one of these."""
    excludes: ClassVar[Collection[str]] = ()
    """It cannot join another plugin that does one of these."""
    needs_seams: ClassVar[bool] = False
    """It works on Lightron's own `Decoder` only, not on a module of transformers."""
    reads_declarations: ClassVar[bool] = False
    """It goes by what modules declare, and so may cut or change a decoder of any family."""
    inexact: ClassVar[bool] = False
    """It changes the result on purpose, as gradient compression does."""

    def pays_off(self, ctx: Context, model: Any, flops: float) -> bool:
        """For `training.auto_plugins`: whether it speeds up a run that has `flops` left a rank.

        Such a plugin has no hook but `wrap_model`, which is called once the weights are loaded.
        """
        return False

    def edit_export(self, export: Export) -> None:
        """For a plugin that changes the model: turn its tensors into what transformers loads."""

    def merge_replicas(self, key: str, own: Tensor, replicas: Group) -> Tensor:
        """For a plugin whose replicas differ: the one tensor that stands for them all.

        All ranks call it at each save, for each weight and optimizer tensor. An export, and a
        resume on another layout, take the result. By default it is the mean.
        """
        total = own.clone()
        replicas.all_reduce(total, "parameter").wait()
        return total / replicas.size
