"""DiLoCo: replicas train apart, and every few steps agree on one outer update.

Gradients are never summed along this axis, so each replica has its own weights and optimizer state.
The ledger's role DIVERGED says so, and checkpoints then keep every replica. At a meeting, the mean
way that the replicas have moved is the gradient of an outer SGD step with Nesterov momentum.
"""

from collections.abc import Generator

import torch
from pydantic import PositiveFloat, PositiveInt

from lightron_core.api import event
from lightron_core.api.parallel import (
    AxisOptions,
    Context,
    Layout,
    Plugin,
    Role,
    Step,
    Trait,
    hookimpl,
)


class DiLoCoOptions(AxisOptions):
    every: PositiveInt = 100
    """Steps between meetings."""
    outer_rate: PositiveFloat = 0.7
    outer_momentum: float = 0.9


class DiLoCo(Plugin):
    """Split the rows among replicas that meet only now and then."""

    api_version = 1
    options_model = DiLoCoOptions
    inexact = True
    does = (Trait.KEEPS_REPLICAS,)
    follows = (Trait.CHANGES_MODEL, Trait.CUTS_WEIGHTS, Trait.CUTS_LAYERS, Trait.SHARDS_STATE)

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.add_axis(self, "rows", self.options.size)

    @hookimpl
    def wrap_model(self, ctx: Context) -> None:
        self.replicas = {}
        for entry in ctx.ledger:  # also those of other stages: all ranks ask for the same groups
            axes = [axis for axis in entry.axes(Role.PARTIAL) if axis.name == self.name]
            if entry.trainable:
                entry.mark(Role.DIVERGED, axes)
                self.replicas[entry] = ctx.mesh.group(*axes)

    @hookimpl(wrapper=True)
    def schedule_step(self, ctx: Context) -> Generator[None, bool, bool]:
        state = ctx.ledger.rank_state
        for entry in ctx.ledger.trained():
            if f"anchor/{entry.name}" not in state:  # a new run, or a new layout
                state[f"anchor/{entry.name}"] = entry.tensor.detach().clone()
                state[f"velocity/{entry.name}"] = torch.zeros_like(entry.tensor)
        return (yield)

    @event
    def after_update(self, ctx: Context, step: Step) -> None:
        if step.number % self.options.every == 0:
            self.meet(ctx)

    @torch.no_grad()
    def meet(self, ctx: Context) -> None:
        state, momentum = ctx.ledger.rank_state, self.options.outer_momentum
        for entry in ctx.ledger.trained():
            anchor, replicas = state[f"anchor/{entry.name}"], self.replicas[entry]
            gradient = (anchor - entry.tensor) / replicas.size
            replicas.all_reduce(gradient, "gradient").wait()
            velocity = state[f"velocity/{entry.name}"].mul_(momentum).add_(gradient)
            anchor -= self.options.outer_rate * (gradient + momentum * velocity)
            entry.tensor.copy_(anchor)
