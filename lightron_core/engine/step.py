"""One step's micro-batches, and the forward and backward passes that any schedule is made of."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightron_core.batches import Batch, to_device
from lightron_core.engine.context import Context
from lightron_core.engine.layout import TOKENS
from lightron_core.engine.ledger import Entry
from lightron_core.engine.protocols import Chunk, Result
from lightron_core.engine.rates import learning_rate
from lightron_core.engine.reach import are_reached
from lightron_core.engine.trainable import Trainable
from lightron_core.errors import LightronError
from lightron_core.released import HasStatistics, ReleasedStep

Part = Literal["all", "inputs", "weights"]
USES = "uses"
"""A statistic: for each of `Context.optional_entries`, the passes that have used it."""


@dataclass(frozen=True)
class Backward:
    """A backward pass. After the `last` of a chunk, its gradients are final."""

    chunk: Chunk
    part: Part
    last: bool


@dataclass(frozen=True)
class Totals(HasStatistics):
    """A step's sums, the same on every rank."""

    loss: float
    """The objective's own, for each target or example."""
    aux_loss: float
    grad_norm: float
    stop: bool
    statistics: dict[str, torch.Tensor]

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.aux_loss + self.grad_norm)


@dataclass
class _Pass:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    objective: Tensor | None
    """What backward starts from."""
    deferred_loss: Tensor | None
    """The objective's own, if it may get its value only in backward."""


class Step(ReleasedStep):
    """One step's micro-batches, and what their passes have added up to so far."""

    def __init__(
        self,
        ctx: Context,
        model: Trainable,
        number: int,
        batches: list[Batch],
        targets: int,
        inputs: int,
        training: bool,
        started: float,
    ) -> None:
        super().__init__()
        self.number = number
        """From 1."""
        self.started = started
        """`time.perf_counter()` before its rows were read."""
        self.batches = batches
        """This rank's micro-batches."""
        self.targets, self.inputs = targets, inputs
        """The counts of target tokens and of all but padding, on all ranks together."""
        self.shared = 0
        """Of the inputs: those that were not computed, since another document has them too."""
        self.count = targets
        """What the loss is divided by: all ranks' targets, or their examples."""
        self.rows = ctx.config.training.global_batch_size
        """The rows of all ranks together."""
        self.draw = 0
        """How many earlier steps add to the same update. Each has its own random streams."""
        self.training = training
        """False in an evaluation, which has no backward passes."""
        self.defers_loss = False
        """If so, a micro-batch's loss is added to `loss` in its backward pass, not in forward."""
        self.learning_rate = learning_rate(ctx.config.training, number) if training else 0.0
        self.clip_factor: float | None = None
        """What clipping multiplied the gradients by. It is known in `after_update`."""
        self.is_skipped = False
        """Whether the update was left out. It is known in `after_update`."""
        self.metrics: dict[str, Any] = {}
        """What the first rank adds to this step's line of metrics.jsonl."""
        self.notes: list[str] = []
        """Lines that the first rank shows on the console after this step."""

        zeros = partial(torch.zeros, dtype=torch.float64, device=ctx.device)
        self.loss, self.aux_loss = zeros(()), zeros(())
        self.statistics = {name: zeros(shape) for name, shape in model.statistics.items()}
        """Sums that the model and the objective declare by name; so far over this rank alone."""
        if training and ctx.optional_entries:
            self.statistics[USES] = zeros(len(ctx.optional_entries))
        self._added_losses: list[Tensor] | None = None
        self._ctx, self._events = ctx, ctx.stack.events
        self._model = model
        self._passes: dict[tuple[Chunk, int], _Pass] = {}
        self._postponed: dict[tuple[Chunk, int], list[Callable[[], None]]] = {}
        self._finished: Counter[Chunk] = Counter()
        self._unfinished = dict.fromkeys(ctx.ledger.trained() if training else [])
        self._is_last_pass = False

    def forward(self, chunk: Chunk, index: int, inputs: Sequence[Tensor] = ()) -> list[Tensor]:
        """Run micro-batch `index` through `chunk`, and return the next chunk's `inputs`."""
        self._ctx.activity.progress += 1
        outputs = self.run_forward(chunk, index, inputs)
        if not self.training:
            self._finished[chunk] += 1
        return outputs

    def run_forward(self, chunk: Chunk, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        mesh = self._ctx.mesh
        # Seeded anew each time, so dropout needs no saved state and ignores the schedule's order.
        keys = "dropout", self.number, index + (self.draw << 32), chunk.layers.start
        _seed_torch(mesh.seed(*keys, differ=mesh.splitting(*TOKENS)), self._ctx.device)
        inputs = [
            x.detach().requires_grad_(self.training and x.is_floating_point()) for x in inputs
        ]
        self._model.may_defer_loss = self.defers_loss
        with torch.set_grad_enabled(self.training), self._watching_modules(chunk):
            self._added_losses = []
            output = self._model(self.batches[index], chunk, inputs)
            added, self._added_losses = self._added_losses, None
            objective = self._total_loss(output, added)
        for name, at, value in output.statistics:
            self.statistics[name][at] += value.detach()
        if USES in self.statistics and chunk.first and self.batches[index].attachments:
            optional = [e.parameter if e.held else None for e in self._ctx.optional_entries]
            uses = torch.tensor(are_reached(optional, [*output.hidden, objective]))
            self.statistics[USES] += to_device(uses, self._ctx.device)
        if self.training:
            deferred_loss = output.loss if self.defers_loss else None
            self._passes[chunk, index] = _Pass(inputs, output.hidden, objective, deferred_loss)
        if output.loss is not None and not self.defers_loss:
            self.loss += output.loss.detach()
        return [tensor.detach() for tensor in output.hidden]

    def add_loss(self, term: Tensor) -> None:
        """From within a forward pass: add a differentiable auxiliary term.

        It is a sum over this rank's tokens, equal on ranks that split weights, and is divided by
        `count` as the loss is. A call from a recomputed layer is ignored, so it counts once.
        """
        if self._added_losses is not None:
            self._added_losses.append(term)

    def backward(
        self, chunk: Chunk, index: int, gradients: Sequence[Tensor] = (), part: Part = "all"
    ) -> list[Tensor]:
        """Take the gradients of `forward`'s floating-point outputs, and return its inputs'.

        The part "inputs" postpones the gradients of weight matrices until the part "weights".
        """
        self._ctx.activity.progress += 1
        if part != "inputs":
            self._finished[chunk] += 1
        backward = Backward(chunk, part, last=self._finished[chunk] == len(self.batches))
        self._is_last_pass = backward.last and part == "all"
        input_gradients = self.run_backward(backward, index, gradients)
        if backward.last:
            self._announce(self._entries_of(chunk))
        return input_gradients

    def run_backward(
        self, backward: Backward, index: int, gradients: Sequence[Tensor]
    ) -> list[Tensor]:
        key = backward.chunk, index
        self._events.before_backward(ctx=self._ctx, step=self, backward=backward)
        if backward.part == "weights":
            input_gradients = []
            for work in self._postponed.pop(key):
                work()
        elif backward.part == "inputs":
            with self._model.backlog.collect() as self._postponed[key]:
                input_gradients = self._backpropagate(self._passes.pop(key), gradients)
        else:
            input_gradients = self._backpropagate(self._passes.pop(key), gradients)
        self.batches[index].places.forget()
        self._events.after_backward(ctx=self._ctx, step=self, backward=backward)
        return input_gradients

    def check_complete(self) -> None:
        for chunk in self._ctx.chunks:
            if self._finished[chunk] != len(self.batches):
                raise LightronError(
                    f"the schedule finished {self._finished[chunk]} of the step's "
                    f"{len(self.batches)} micro-batches."
                )

    def _backpropagate(self, saved: _Pass, gradients: Sequence[Tensor]) -> list[Tensor]:
        outputs = [tensor for tensor in saved.outputs if tensor.is_floating_point()]
        roots = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        if saved.objective is not None and saved.objective.requires_grad:
            roots.append((saved.objective, torch.ones_like(saved.objective)))
        if roots:
            torch.autograd.backward(
                [root for root, _ in roots], [gradient for _, gradient in roots]
            )
        if saved.deferred_loss is not None:
            self.loss += saved.deferred_loss.detach()
        inputs = [tensor for tensor in saved.inputs if tensor.requires_grad]
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]

    def _total_loss(self, output: Result, added: list[Tensor]) -> Tensor | None:
        """What backward starts from. The auxiliary terms are also added to `aux_loss`."""
        extras = [output.extra_loss, *added]
        terms = [term / max(self.count, 1) for term in extras if term is not None]
        if output.aux_loss is not None:
            terms.append(output.aux_loss / max(self.rows, 1))
        for term in terms:
            self.aux_loss += term.detach()
        if output.loss is not None:
            terms.append(output.loss / max(self.count, 1))
        return sum(terms[1:], terms[0]) if terms else None

    @contextmanager
    def _watching_modules(self, chunk: Chunk) -> Iterator[None]:
        modules: list[nn.Module] = []
        if self.training:
            modules += self._model.blocks().values()
            if chunk.last:
                modules += self._model.last_modules()
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(self._watch, prepend=True))
            yield

    def _entries_of(self, chunk: Chunk) -> list[Entry]:
        """The entries that no unfinished chunk may still add to."""
        if all(self._finished[each] == len(self.batches) for each in self._ctx.chunks):
            return list(self._unfinished)
        blocks = [block for i, block in self._model.blocks().items() if i in chunk.layers]
        return self._ctx.ledger.within(*blocks)

    def _watch(self, block: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Announce a block's gradients as soon as the last backward pass has left it."""

        def announce(_: Tensor) -> None:
            if self._is_last_pass:
                self._announce(e for e in self._ctx.ledger.within(block) if e.view is None)

        # A leaf's hook may run before the weights' own; a chunk ends there anyway.
        if arguments and isinstance(arguments[0], Tensor) and arguments[0].grad_fn:
            arguments[0].register_hook(announce)

    def _announce(self, entries: Iterable[Entry]) -> None:
        final = [entry for entry in entries if entry in self._unfinished]
        for entry in final:
            del self._unfinished[entry]
        self._events.gradients_final(ctx=self._ctx, step=self, entries=final)


def _seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
