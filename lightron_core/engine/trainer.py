"""One rank's training: the five hooks in their order."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from lightron_core.batches import NO_TARGET, PADDING, Row, collate
from lightron_core.config import Config
from lightron_core.engine.changes import noting_changes
from lightron_core.engine.context import Context
from lightron_core.engine.gradients import GradientCopies, GradientSum, squared_norm
from lightron_core.engine.layout import TOKENS, Layout, even_share
from lightron_core.engine.ledger import Role
from lightron_core.engine.optimizer import Optimizer, OptimizerState
from lightron_core.engine.plugin import Trait
from lightron_core.engine.protocols import HasStatistics, Trainable
from lightron_core.engine.rounding import keeping_rounded_copies
from lightron_core.engine.stack import Stack
from lightron_core.engine.step import Step, notify

ModelT = TypeVar("ModelT", bound=Trainable)


def declare_layout(stack: Stack) -> Layout:
    layout = Layout()
    stack.build_mesh(layout=layout)
    return layout


@dataclass(frozen=True)
class Totals(HasStatistics):
    """A step's figures, the same on every rank."""

    loss: float
    """The objective's own, for each target or pair."""
    aux_loss: float
    grad_norm: float
    stop: bool
    statistics: dict[str, torch.Tensor]

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.aux_loss + self.grad_norm)


class Trainer(Generic[ModelT]):
    """Making one applies the whole stack on the meta device; `allocate` then takes memory."""

    def __init__(
        self,
        config: Config,
        stack: Stack,
        model: ModelT,
        optimizer: Optimizer | None,
        device: torch.device,
        store: dist.Store | None = None,
        is_resumed: bool = False,
    ) -> None:
        """Without an `optimizer` it is a second model, which is frozen."""
        layout = declare_layout(stack)
        layout.fit(dist.get_world_size(), config.mesh_order)
        self.model = model
        self.ctx = ctx = Context(config, stack, layout, model, device, store)
        ctx.is_second_model = optimizer is None
        ctx.is_resumed = is_resumed
        self._settle_parameters()
        stack.after_each_wrap(self._settle_parameters)
        stack._around_each_wrap(partial(noting_changes, cast(nn.Module, model), ctx._changed_by))
        stack.wrap_model(ctx=ctx, model=model)
        model.finish_set_up(ctx)
        if optimizer:
            optimizer.set_up(ctx)
            self.optimizer = OptimizerState(ctx, optimizer)
        self.before_passes: list[Callable[[Step], None]] = []

        mesh = ctx.mesh
        self._token_sums = GradientSum(ctx, over=lambda axis: axis.splits in TOKENS)
        self._other_sums = GradientSum(ctx, over=lambda axis: True)
        self._copies = GradientCopies(ctx)
        self.everyone = mesh.group(*mesh.axes.values())
        self._token_holders = mesh.group(*mesh.splitting(*TOKENS))
        for entry in ctx.ledger:  # for checkpoints
            if axes := entry.axes(Role.DIVERGED):
                mesh.group(*axes)
        mesh.frozen = True
        sharers = len(mesh.ranks(mesh.splitting("rows")))
        rows = config.training.global_batch_size
        if sharers > rows:
            ctx.facts["idle"] = f"{sharers} ranks share out {rows} rows; raise global_batch_size"

    def _settle_parameters(self) -> None:
        """Between plugins: follow what the last one replaced, froze or unfroze."""
        ctx = self.ctx
        ctx.ledger._follow_replacements()
        # A frozen matrix needs no fp32 copy. Plugins for release 0.1 may shard only one dtype.
        sharders = (p for p in ctx.stack.plugins if Trait.SHARDS_STATE in p.does)
        may_narrow = ctx.dtype == torch.bfloat16 and all(p.reads_declarations for p in sharders)
        for entry in ctx.ledger:
            parameter = entry.parameter
            if ctx.is_second_model:
                parameter.requires_grad_(False)
            if may_narrow and entry.view is None and len(entry.shape) > 1:
                dtype = torch.float32 if entry.trainable else ctx.dtype
                if parameter.dtype != dtype and isinstance(parameter, nn.Parameter):
                    entry.assign(nn.Parameter(parameter.to(dtype), entry.trainable))

    def allocate(self) -> None:
        self.ctx.ledger.allocate(self.ctx._state_device, self.ctx.device)

    def deal(self, rows: range, micro_batch_size: int | None = None) -> list[range]:
        """This rank's micro-batches of `rows`. Every rank gets as many, if need be empty ones."""
        mesh = self.ctx.mesh
        size = micro_batch_size or self.ctx.config.training.micro_batch_size
        peers = mesh.ranks(mesh.splitting("rows"))
        share = even_share(len(rows), len(peers), peers.index(mesh.rank))
        own = rows[share.start : share.stop] if self.ctx.reads_data else range(0)
        count = self.ctx.count_micro_batches(len(rows), size)
        return [own[index * size : (index + 1) * size] for index in range(count)]

    def start_step(self, number: int, rows: Iterable[Sequence[Row]], training: bool) -> Step:
        ctx = self.ctx
        started = time.perf_counter()
        multiple = ctx.mesh.layout.length_multiple
        batches = [collate(each, multiple, self.model.extra_fields) for each in rows]
        counts = torch.zeros(3, dtype=torch.long)
        for batch in batches:
            ctx.stack.shard_batch(ctx=ctx, batch=batch)
            counts[0] += (batch["targets"] != NO_TARGET).sum()
            counts[1] += (batch["positions"] != PADDING).sum()
            counts[2] += self.model.count(batch)
            batch.move_to(ctx.device)
        self._token_holders.all_reduce(counts, "statistics").wait()
        targets, inputs, count = counts.tolist()
        step = Step(ctx, self.model, number, batches, targets, inputs, training, started)
        step.count = count
        return step

    def run_passes(self, step: Step) -> None:
        """Forward and, in training, backward and every sum of gradients."""
        self.compute(step)
        if step.training:
            notify(step.before_update)

    def compute(self, step: Step) -> None:
        """As `run_passes`, but more gradients may be added before the update."""
        # A GPU's host does not wait in a stuck collective, but at whatever it next asks of it.
        self.ctx.awaits_device = self.ctx.device.type == "cuda"
        notify(self.before_passes, step)
        self.model.train(step.training)
        # The sums that no plugin has claimed. They run beside backward, unless a plugin might
        # still want to see this rank's own gradients.
        overlaps = not self.ctx.stack.may_edit_gradients
        if step.training:
            self._other_sums.prepare()
            self._token_sums.prepare()
            if overlaps:
                step.gradients_final.append(self._token_sums.add)
        # A plugin that shards a weight makes and frees the whole of it by itself.
        with keeping_rounded_copies(e.tensor for e in self.ctx.ledger.held() if e.view is None):
            self.ctx.stack.schedule_step(ctx=self.ctx, step=step)
        step.check_complete()
        if step.training:
            if not overlaps:
                self._token_sums.add_all()
            self._token_sums.wait()
            self._other_sums.add_all()
            self._other_sums.wait()
            self._copies.make_equal()

    def sum_figures(self, step: Step, stop: bool) -> torch.Tensor:
        """One all-reduce of everything that the ranks must agree on."""
        mesh, ledger = self.ctx.mesh, self.ctx.ledger
        own = [e.tensor.grad for e in ledger.trained() if step.training and ledger.is_first_copy(e)]
        norm = squared_norm([grad for grad in own if grad is not None], self.ctx.device)
        # Ranks that split weights all compute the same loss, so only the first one's counts.
        is_first = all(axis.coordinate(mesh.rank) == 0 for axis in mesh.splitting("weights"))
        share = 1.0 if is_first else 0.0
        stops = torch.full_like(norm, stop or self.ctx.stop_reason is not None)
        scalars = torch.stack([step.loss * share, step.aux_loss * share, norm, stops])
        figures = torch.cat([scalars, *(s.flatten() * share for s in step.statistics.values())])
        self.everyone.all_reduce(figures, "statistics").wait()
        return figures

    def totals(self, step: Step, stop: bool = False) -> Totals:
        """The one place in a step where the host waits for the device."""
        figures = self.sum_figures(step, stop).cpu()
        self.ctx.awaits_device = False
        scalars, *sums = figures.split([4, *(each.numel() for each in step.statistics.values())])
        loss, aux_loss, norm, stops = scalars.tolist()
        statistics = {
            name: total.view_as(own)
            for (name, own), total in zip(step.statistics.items(), sums, strict=True)
        }
        return Totals(loss / max(step.count, 1), aux_loss, math.sqrt(norm), stops > 0, statistics)

    def update(self, step: Step, totals: Totals) -> None:
        """Apply the gradients, unless a figure is not finite or they are a spike, and drop them."""
        step.is_skipped = not totals.finite or self.optimizer.recent_norms.add(totals.grad_norm)
        if not step.is_skipped:
            limit = self.ctx.config.training.max_grad_norm or math.inf
            step.clip_factor = min(1.0, limit / (totals.grad_norm + 1e-6))
            self.optimizer.apply(step.learning_rate, step.clip_factor)
            self.model.after_update(totals.statistics)
        for entry in self.ctx.ledger.trained():
            entry.tensor.grad = None
        notify(step.after_update)
