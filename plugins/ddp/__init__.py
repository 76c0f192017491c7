"""Data parallelism: every rank holds the same weights and takes other rows.

The gradients live in flat buckets. During a step's last backward pass, each bucket's all-reduce
starts as soon as the pass has left its layers, and runs while the earlier layers are computed.
After `fsdp2` the buckets hold shards, which makes the two together HSDP.
"""

from collections.abc import Generator

from pydantic import PositiveFloat

from lightron_core.api import event
from lightron_core.api.parallel import (
    TOKENS,
    AxisOptions,
    Context,
    Entry,
    GradientSum,
    Layout,
    Plugin,
    Step,
    Trait,
    hookimpl,
)


class DdpOptions(AxisOptions):
    bucket_mib: PositiveFloat = 25
    """Gradients are summed in buckets of about this many MiB."""


class DataParallel(Plugin):
    """Split the rows; sum the gradients in buckets while backward runs."""

    options_model = DdpOptions
    options: DdpOptions
    allows_deferred_loss = True
    does = (Trait.SUMS_GRADIENTS,)
    handles_shared_prompts = True
    follows = (
        Trait.CHANGES_MODEL,
        Trait.CUTS_WEIGHTS,
        Trait.CUTS_LAYERS,
        Trait.SHARDS_STATE,
        Trait.KEEPS_REPLICAS,
    )

    @hookimpl
    def build_mesh(self, layout: Layout) -> None:
        layout.add_axis(self, "rows", self.options.size)

    @hookimpl
    def wrap_model(self, ctx: Context) -> None:
        bucket_bytes = max(1, int(self.options.bucket_mib * 2**20))
        # The axes that split the sequence ride along: one all-reduce is cheaper than two.
        self._sums = GradientSum(ctx, lambda axis: axis.splits in TOKENS, bucket_bytes)

    @hookimpl(wrapper=True)
    def schedule_step(self, step: Step) -> Generator[None, bool, bool]:
        if step.training:
            self._sums.prepare()
        done = yield
        self._sums.wait()
        return done

    @event
    def gradients_final(self, entries: list[Entry]) -> None:
        self._sums.add(entries)
