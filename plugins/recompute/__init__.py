"""Activation checkpointing: keep only a block's input, and run the block again in backward.

Router statistics leave a layer as outputs, and those of the second run are dropped, so they count
once. Dropout repeats, since torch restores the random state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightron_core.api import Options
from lightron_core.api.family import Decoder, Model, Tower
from lightron_core.api.parallel import Context, Plugin, Summary, Trait, hookimpl, seams


class RecomputeOptions(Options):
    every: PositiveInt = 1
    """Recompute every n-th layer, from the first."""
    mode: Literal["full", "selective"] = "full"
    """`selective` repeats only the MLP or experts: most of the memory, and no attention."""


class Recompute(Plugin):
    """Trade compute for memory: run layers again in backward."""

    options_model = RecomputeOptions
    options: RecomputeOptions
    does = (Trait.RECOMPUTES,)
    handles_shared_prompts = True

    @classmethod
    def memory_advice(cls, ctx: Context) -> tuple[int, str]:
        return 1, "Add `recompute` to plugins"

    def summarise_set_up(self) -> Summary:
        # A forward pass is a third of the work, and the MLP about two thirds of that.
        repeated = 1 / 3 if self.options.mode == "full" else 2 / 9
        return Summary(work_factor=1 + repeated / self.options.every)

    @hookimpl
    def wrap_model(self, model: Model) -> None:
        for number, block in model.blocks().items():
            module = getattr(block, "mlp", None) if self.options.mode == "selective" else block
            if module is None and not isinstance(model, Decoder):
                raise self.error("`selective` needs layers with an `mlp`. Use `mode: full`.")
            if module is not None and number % self.options.every == 0:
                seams.forward.wrap(module, partial(_recomputed, model), by=self)
        for tower in model.towers:
            for layer in tower.layers()[:: self.options.every]:
                module = getattr(layer, "mlp", layer) if self.options.mode == "selective" else layer
                seams.forward.wrap(module, partial(_recomputed, tower), by=self)


@torch.compiler.disable(recursive=False)
def _recomputed(
    owner: Model | Tower, forward: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **named)

    def run(*positional: Any) -> Any:
        with owner.precision():
            return forward(*positional, **named)

    # Stopping early would let ranks that save different tensors skip different collectives.
    with set_checkpoint_early_stop(False):
        return checkpoint(run, *arguments, use_reentrant=False)
