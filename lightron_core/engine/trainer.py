"""The one owner of the step: it calls the five hooks in their order.

Training, evaluation, the Engine, `verify` and `plan` all drive a Trainer, by `train_step`,
`forward_backward`, `evaluate` and `predict`. So does a sampler, by `predict_uncut`.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from lightron_core.batches import COPIES, NO_TARGET, PADDING, Row, collate
from lightron_core.config import Config
from lightron_core.engine.context import Context
from lightron_core.engine.gradients import (
    UnclaimedSums,
    adding_to_gradients,
    squared_norm,
)
from lightron_core.engine.layout import TOKENS, Layout, even_share
from lightron_core.engine.ledger import Role
from lightron_core.engine.optimizer import Optimizer, OptimizerState
from lightron_core.engine.rounding import keeping_rounded_copies, settle_parameters
from lightron_core.engine.sharing import with_shared_prompts
from lightron_core.engine.stack import Stack
from lightron_core.engine.step import USES, Step, Totals
from lightron_core.engine.trainable import Trainable
from lightron_core.released import ReleasedTrainer, noting_changes

ModelT = TypeVar("ModelT", bound=Trainable)
MicroBatches = Iterable[Sequence[Row]]
"""This rank's rows of a step, as `Trainer.deal` shares them out."""


class CutShort(BaseException):
    """All ranks raise it at once. It is no error, so a task's or library's handler lets it pass."""


def declare_layout(stack: Stack) -> Layout:
    layout = Layout()
    stack.build_mesh(layout=layout)
    return layout


class Trainer(ReleasedTrainer, Generic[ModelT]):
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
        trained: Context | None = None,
    ) -> None:
        """A frozen second model has no `optimizer`, and is given the context of the `trained`."""
        layout = declare_layout(stack)
        layout.fit(dist.get_world_size(), config.mesh_order)
        self.model, self.stack = model, stack
        self.ctx = ctx = Context(
            config, stack, layout, model, device, store, is_resumed=is_resumed, trained=trained
        )
        self.why_not_shared = self._obstacle_to_sharing(config.training.share_prompts)
        """Why each document computes its own prompt. None if they share them."""
        self._shortest_row = min(each.training.seq_length for each in config.by_phase().values())
        self._wrap_model()
        if optimizer:
            optimizer.set_up(ctx)
            self.optimizer = OptimizerState(ctx, optimizer, config.training)
        self._pending: list[Step] = []
        self._is_sampling = self._may_stop = False

        mesh = ctx.mesh
        self._sums = UnclaimedSums(ctx, overlaps=not stack.may_edit_gradients)
        stack.listen(self._sums)
        self.everyone = mesh.group(*mesh.axes.values())
        self._token_holders = mesh.group(*mesh.splitting(*TOKENS))
        for entry in ctx.ledger:  # for checkpoints
            if axes := entry.axes(Role.DIVERGED):
                mesh.group(*axes)
        mesh.frozen = True

    def allocate(self) -> None:
        ctx = self.ctx
        ctx.ledger.allocate(ctx.state_device if ctx.offloads_state else ctx.device, ctx.device)

    def deal(self, rows: range, micro_batch_size: int | None = None) -> list[range]:
        """This rank's micro-batches of `rows`. Every rank gets as many, if need be empty ones."""
        mesh = self.ctx.mesh
        size = micro_batch_size or self.ctx.config.training.micro_batch_size
        peers = mesh.ranks(mesh.splitting("rows"))
        share = even_share(len(rows), len(peers), peers.index(mesh.rank))
        own = rows[share.start : share.stop] if self.ctx.reads_data else range(0)
        count = self.ctx.count_micro_batches(len(rows), size)
        return [own[index * size : (index + 1) * size] for index in range(count)]

    def train_step(self, number: int, rows: MicroBatches, total_rows: int) -> tuple[Step, Totals]:
        """One update, from `total_rows` rows on all ranks together."""
        self.forward_backward(number, rows, total_rows)
        return self.apply_gradients()

    @property
    def has_gradients(self) -> bool:
        return bool(self._pending)

    def forward_backward(self, number: int, rows: MicroBatches, total_rows: int) -> Step:
        """Add the summed gradients of `rows` to those that wait for `apply_gradients`."""
        with adding_to_gradients(self.ctx.ledger.trained()):
            step = self.start_step(number, rows, training=True, may_share=True)
            step.rows = total_rows
            step.draw = len(self._pending)
            step.defers_loss = self.stack.allows_deferred_loss
            self.compute(step)
        for earlier in self._pending[-1:]:
            earlier.batches = []  # only its sums are still needed
        self._pending.append(step)
        return step

    def apply_gradients(self, learning_rate: float | None = None) -> tuple[Step, Totals]:
        """Clip the gradients so far and update the weights. It returns the last step that added."""
        *earlier, step = self._pending
        step.learning_rate = step.learning_rate if learning_rate is None else learning_rate
        for each in earlier:  # the update must see a loss that is not finite, and all the counts
            step.loss += each.loss * 0
            for name, own in step.statistics.items():
                own += each.statistics.get(name, 0)
        self.stack.events.before_update(ctx=self.ctx, step=step)
        totals = self.totals(step)
        self.update(step, totals)
        return step, totals

    def drop_gradients(self) -> None:
        self._pending = []
        for entry in self.ctx.ledger.trained():
            entry.tensor.grad = None

    def evaluate(self, number: int, rows: MicroBatches) -> tuple[Step, Totals]:
        step = self.start_step(number, rows, training=False, may_share=True)
        self.compute(step)
        return step, self.totals(step)

    def predict(self, like: Step, receive: Callable[[Any], None]) -> None:
        """Run a step's micro-batches forward, and give `receive` each prediction, not a loss."""
        self._stop_if_asked()
        counts = like.targets, like.inputs
        step = Step(self.ctx, self.model, like.number, like.batches, *counts, False, like.started)
        with self.model.predicting(receive):
            self.compute(step)

    @contextmanager
    def stopping_on_request(self) -> Iterator[None]:
        """Within it, a prediction raises CutShort once any rank has been asked to stop."""
        self._may_stop = True
        try:
            yield
        finally:
            self._may_stop = False

    @contextmanager
    def sampling(self, reserved_bytes: int = 0) -> Iterator[None]:
        """Around many calls of `predict_uncut`, so that weights are made ready only once."""
        # A compiled layer has no place for states, and would be compiled again for each form.
        with self._rounding_once(), torch.compiler.set_stance("force_eager"):
            self.stack.events.before_sampling(ctx=self.ctx, reserved_bytes=reserved_bytes)
            self.model.train(False)
            self._is_sampling = True
            try:
                yield
            finally:
                self._is_sampling = False
                self.stack.events.after_sampling(ctx=self.ctx)
                self.ctx.activity.awaits_device = False

    def predict_uncut(self, row: Row, sampling: Any, receive: Callable[[Any], None]) -> None:
        """Run one row forward, as `places.sampling` says, and give `receive` its prediction.

        No axis cuts it: ranks that split rows or the sequence each bring a row of their own.
        """
        self._stop_if_asked()
        batch = collate([row], self.ctx.mesh.layout.length_multiple, self.model.extra_fields)
        batch.places.sampling = sampling
        self.model.prepare(batch)
        batch.places.sampling = None  # a plugin may send the batch, and states stay on their rank
        self._shard_uncut(ctx=self.ctx, batch=batch)
        batch.move_to(self.ctx.device)
        batch.places.sampling = sampling
        step = Step(self.ctx, self.model, 0, [batch], 0, 0, False, time.perf_counter())
        with self.model.predicting(receive):
            self.compute(step)

    # The parts of a step, in their order.

    def start_step(
        self, number: int, rows: MicroBatches, training: bool, may_share: bool = False
    ) -> Step:
        """With `may_share`, its micro-batches need not have the rows as they were given."""
        ctx = self.ctx
        started = time.perf_counter()
        if shares := may_share and not self.why_not_shared:
            rows = with_shared_prompts(list(rows), self._shortest_row)
        multiple = ctx.mesh.layout.length_multiple
        batches = [collate(each, multiple, self.model.extra_fields) for each in rows]
        counts = torch.zeros(len(batches), 4, dtype=torch.long)
        for batch, own in zip(batches, counts, strict=True):
            self.model.prepare(batch)
            self.stack.shard_batch(ctx=ctx, batch=batch)
            own[0] = (batch["targets"] != NO_TARGET).sum()
            own[1] = (batch["positions"] != PADDING).sum()
            own[2] = self.model.count(batch)
            own[3] = batch[COPIES].sum() - own[1] if COPIES in batch.fields else 0
            batch.move_to(ctx.device)
        self._token_holders.all_reduce(counts, "statistics").wait()
        targets, computed, count, shared = counts.sum(0).tolist()
        if shares and not ctx.mesh.splitting("layers"):  # whose schedule may need them all
            batches = batches[: max(1, int(counts[:, 1].count_nonzero()))]
        step = Step(ctx, self.model, number, batches, targets, computed + shared, training, started)
        step.count, step.shared = count, shared
        return step

    def compute(self, step: Step) -> None:
        """Forward and, in training, backward and every sum of gradients."""
        ctx = self.ctx
        ctx.activity.awaits_device = ctx.device.type == "cuda"
        self.stack.events.before_passes(ctx=ctx, step=step)
        if not self._is_sampling:  # it walks all modules, which a pass of one token would notice
            self.model.train(step.training)
        if step.training:
            self._sums.prepare()
        with self._rounding_once():
            self.stack.schedule_step(ctx=ctx, step=step)
        step.check_complete()
        if step.training:
            self._sums.finish()

    def sum_totals(self, step: Step, stop: bool = False) -> torch.Tensor:
        """One all-reduce of everything that the ranks must agree on."""
        mesh, ledger = self.ctx.mesh, self.ctx.ledger
        own = [e.tensor.grad for e in ledger.trained() if step.training and ledger.is_first_copy(e)]
        norm = squared_norm([grad for grad in own if grad is not None], self.ctx.device)
        # Ranks that split weights all compute the same loss, so only the first one's counts.
        is_first = all(axis.coordinate(mesh.rank) == 0 for axis in mesh.splitting("weights"))
        share = 1.0 if is_first else 0.0
        stops = torch.full_like(norm, stop or self.ctx.activity.stop_reason is not None)
        scalars = torch.stack([step.loss * share, step.aux_loss * share, norm, stops])
        sums = torch.cat([scalars, *(s.flatten() * share for s in step.statistics.values())])
        self.everyone.all_reduce(sums, "statistics").wait()
        return sums

    def totals(self, step: Step, stop: bool = False) -> Totals:
        """The one point in a step where the host waits for the device."""
        flat = self.sum_totals(step, stop).cpu()
        self.ctx.activity.awaits_device = False
        scalars, *sums = flat.split([4, *(each.numel() for each in step.statistics.values())])
        loss, aux_loss, norm, stops = scalars.tolist()
        statistics = {
            name: total.view_as(own)
            for (name, own), total in zip(step.statistics.items(), sums, strict=True)
        }
        return Totals(loss / max(step.count, 1), aux_loss, math.sqrt(norm), stops > 0, statistics)

    def update(self, step: Step, totals: Totals) -> None:
        """Apply the gradients, unless the step is to be skipped, and drop them."""
        step.is_skipped = (
            self.ctx.config.training.skips(step.number)
            or not totals.finite
            or self.optimizer.recent_norms.add(totals.grad_norm)
        )
        if not step.is_skipped:
            highest = self.ctx.config.training.max_grad_norm or math.inf
            step.clip_factor = min(1.0, highest / (totals.grad_norm + 1e-6))
            uses = zip(self.ctx.optional_entries, totals.statistics.get(USES, ()), strict=True)
            unused = dict.fromkeys(entry for entry, count in uses if not count)
            self.optimizer.apply(step.learning_rate, step.clip_factor, unused)
            self.model.after_update(totals.statistics)
        self.drop_gradients()
        self.stack.events.after_update(ctx=self.ctx, step=step, totals=totals)

    def _stop_if_asked(self) -> None:
        if self._may_stop:
            is_asked = self.ctx.activity.stop_reason is not None
            requests = torch.tensor(int(is_asked), device=self.ctx.device)
            self.everyone.all_reduce(requests, "statistics").wait()
            if requests:
                raise CutShort

    def _obstacle_to_sharing(self, is_wanted: bool) -> str | None:
        unaware = (p.name for p in self.stack.plugins if not p.handles_shared_prompts)
        causes = [
            None if is_wanted else "training.share_prompts is off",
            self.model.obstacle_to_sharing(),
            *(f"{name} does not say that it handles them" for name in unaware),
        ]
        return next(filter(None, causes), None)

    def _rounding_once(self) -> AbstractContextManager[None]:
        # A plugin that shards a weight makes and frees the whole of it by itself.
        return keeping_rounded_copies(e.tensor for e in self.ctx.ledger.held() if e.view is None)

    @cached_property
    def _shard_uncut(self) -> Any:
        return self.stack.shard_batch_without(self.ctx.mesh.layout.plugins_splitting("sequence"))

    def _wrap_model(self) -> None:
        ctx, model = self.ctx, self.model

        @contextmanager
        def one_plugin(name: str) -> Iterator[None]:
            with noting_changes(ctx, model, name):
                yield
                settle_parameters(ctx)

        settle_parameters(ctx)
        self.stack.around_each_wrap(one_plugin)
        self.stack.wrap_model(ctx=ctx, model=model)
        ctx.optional_entries += [
            e for e in ctx.ledger if e.trainable and model.needs_attachments(e)
        ]
        model.finish_set_up(ctx)
