"""The events of a run. These docstrings are their reference.

To observe one, give a plugin a method of that name, marked with `@event`. It may leave out the
arguments that it does not need. Listeners are called on every rank, in stack order;
`@event(tryfirst=True)` comes before the others.
"""

from typing import Any

from lightron_core.engine.context import Context
from lightron_core.engine.dispatch import event_spec as spec
from lightron_core.engine.ledger import Entry
from lightron_core.engine.step import Backward, Step, Totals


@spec
def before_passes(ctx: Context, step: Step) -> None:
    """The step's micro-batches are ready, and none has run. It also comes in an evaluation."""


@spec
def before_backward(ctx: Context, step: Step, backward: Backward) -> None:
    """A backward pass is about to run."""


@spec
def after_backward(ctx: Context, step: Step, backward: Backward) -> None:
    """A backward pass has run."""


@spec
def gradients_final(ctx: Context, step: Step, entries: list[Entry]) -> None:
    """This rank has added the last to these gradients. Each trained entry comes once a step."""


@spec
def before_update(ctx: Context, step: Step) -> None:
    """Every sum of gradients is done, and they are not yet clipped."""


@spec
def after_update(ctx: Context, step: Step, totals: Totals) -> None:
    """The weights have changed, unless `step.is_skipped`."""


@spec
def before_sampling(ctx: Context, reserved_bytes: int) -> None:
    """Many short forward passes follow, and no update. Their states take `reserved_bytes`."""


@spec
def after_sampling(ctx: Context) -> None:
    """Those passes have ended, or one has raised."""


@spec
def after_evaluation(ctx: Context, line: dict[str, Any]) -> None:
    """An evaluation has ended with this line of metrics."""


@spec
def before_save(ctx: Context, number: int) -> None:
    """The state is about to be read for the checkpoint of step `number`."""
