"""ZeRO-1: data parallelism in which each rank updates only a slice of every parameter.

Weights and gradients stay whole, but the optimizer's state is divided by the number of ranks. The
ledger is told that a rank's box is its slice, and checkpoints and `verify` follow from that.
"""

from collections.abc import Generator
from operator import itemgetter

import torch.nn.functional as F
from torch import Tensor

from lightron_core.api import event
from lightron_core.api.parallel import (
    AxisOptions,
    Context,
    Entry,
    Group,
    Layout,
    Plugin,
    Role,
    Trait,
    hookimpl,
)


class Zero1(Plugin):
    """Split the rows, and shard the optimizer's state."""

    api_version = 1
    options_model = AxisOptions
    does = (Trait.SHARDS_STATE,)
    excludes = (Trait.SHARDS_STATE,)
    follows = (Trait.CHANGES_MODEL, Trait.CUTS_WEIGHTS, Trait.CUTS_LAYERS)

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.add_axis(self, "rows", self.options.size)

    @hookimpl
    def wrap_model(self, ctx: Context) -> None:
        self.groups: dict[Entry, Group] = {}
        for entry in ctx.ledger:  # also those of other stages: all ranks ask for the same groups
            # Experts may have taken a factor of this axis already.
            axes = [axis for axis in entry.axes(Role.PARTIAL) if axis.name == self.name]
            if entry.trainable and axes:
                group = ctx.mesh.group(*axes)
                rows = -(-entry.box.sizes[0] // group.size)
                own = slice(rows * group.index, rows * (group.index + 1))
                entry.shard(0, range(own.start, own.stop), over=axes, view=itemgetter(own))
                if entry.held:
                    self.groups[entry] = group

    @hookimpl(wrapper=True)
    def schedule_step(self) -> Generator[None, bool, bool]:
        # Gathering before each step also serves the first weights and those of a checkpoint.
        for entry, group in self.groups.items():
            weight = entry.parameter.detach()
            whole = padded(weight, -len(weight) % group.size)
            group.all_gather(whole, whole.chunk(group.size)[group.index], "parameter").wait()
            weight.copy_(whole[: len(weight)])
        return (yield)

    @event(tryfirst=True)  # before other plugins read them
    def gradients_final(self, entries: list[Entry]) -> None:
        for entry in entries:
            if (group := self.groups.get(entry)) and (gradient := entry.parameter.grad) is not None:
                whole = padded(gradient, -len(gradient) % group.size)
                own = whole.new_empty(len(whole) // group.size, *whole.shape[1:])
                group.reduce_scatter(own, whole, "gradient").wait()
                entry.tensor.grad, entry.parameter.grad = own[: len(entry.tensor)], None


def padded(tensor: Tensor, rows: int) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rows))
