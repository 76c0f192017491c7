"""The five hooks. These docstrings are their reference.

The first three edit their argument in place. Arguments only ever gain fields, and an
implementation may leave out those it does not need.
"""

from __future__ import annotations

import pluggy

from lightron_core.batches import Batch
from lightron_core.engine.context import Context
from lightron_core.engine.group import Handle, Request
from lightron_core.engine.layout import Layout
from lightron_core.engine.step import Step
from lightron_core.engine.trainable import Trainable

spec = pluggy.HookspecMarker("lightron")
hookimpl = pluggy.HookimplMarker("lightron")


@spec
def build_mesh(layout: Layout) -> None:
    """Declare this plugin's axis with `layout.add_axis` or `layout.fold_axis`.

    Called once, in stack order, before any process group exists.
    """


@spec
def wrap_model(ctx: Context, model: Trainable) -> None:
    """Cut parameters through `ctx.ledger`, and fill the model's seams.

    Called once, in stack order, while the model is on the meta device. This is also the place to
    ask `ctx.mesh` for groups: every rank must ask for the same ones in the same order.
    """


@spec
def shard_batch(ctx: Context, batch: Batch) -> None:
    """Keep this rank's positions of a micro-batch with `batch.keep`, or add fields to it.

    Called for each micro-batch while it is still in host memory, in reverse stack order: from
    the outermost cut in.
    """


@spec(firstresult=True)
def communicate(ctx: Context, request: Request) -> Handle | None:
    """Start one collective, or one batch of sends and receives, and return its handle.

    Called in stack order until one returns a handle; torch.distributed answers last. Return None
    to decline, judging only by facts that are equal on all ranks of the group. `ctx.pass_on` gives
    a changed request to the implementations after yours. A wrapper observes each request once.
    """


@spec(firstresult=True)
def schedule_step(ctx: Context, step: Step) -> bool | None:
    """Run every micro-batch through `step.forward` and, in training, `step.backward`; return True.

    One plugin at most may replace the default, which is plain accumulation. Any number may
    surround it as wrappers, earlier plugins inside later ones, to prepare their own work before it
    runs and to finish that after.
    """
