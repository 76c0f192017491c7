"""One step's micro-batches, and the forward and backward passes that any schedule is made of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from lightron_core.batches import LOSS_SLOPE
from lightron_core.engine.layout import TOKENS
from lightron_core.engine.protocols import Chunk, HasStatistics, Result, Trainable
from lightron_core.engine.rates import learning_rate
from lightron_core.engine.stack import changes_model
from lightron_core.errors import LightronError

if TYPE_CHECKING:
    from lightron_core.batches import Batch
    from lightron_core.engine.context import Context
    from lightron_core.engine.ledger import Entry

Part = Literal["all", "inputs", "weights"]


@dataclass(frozen=True)
class Backward:
    """A backward pass. After the `last` of a chunk, its gradients are final."""

    chunk: Chunk
    part: Part
    last: bool


@dataclass
class _Pass:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    objective: Tensor | None


class Step(HasStatistics):
    """Subscribe to an event by appending a function to its list, in a `schedule_step` wrapper."""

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
        self.number = number
        self.started = started
        """`time.perf_counter()` before its rows were read."""
        self.batches = batches
        self.targets, self.inputs = targets, inputs
        """The counts of target tokens and of all but padding, on all ranks together."""
        self.count = targets
        """What the loss is divided by: all ranks' targets, or their pairs."""
        self.rows = ctx.config.training.global_batch_size
        self.draw = 0
        """Tells apart the random streams of steps that add to one update."""
        self.training = training
        self.learning_rate = learning_rate(ctx.config.training, number) if training else 0.0
        self.clip_factor: float | None = None
        """What clipping multiplied the gradients by. It is known in `after_update`."""
        self.is_skipped = False
        """Whether the update was left out. It is known in `after_update`."""
        self.metrics: dict[str, Any] = {}
        """What the first rank adds to this step's line of metrics.jsonl."""
        self.notes: list[str] = []
        """Lines that the first rank shows on the console after this step."""

        self.before_backward: list[Callable[[Backward], None]] = []
        self.after_backward: list[Callable[[Backward], None]] = []
        self.gradients_final: list[Callable[[list[Entry]], None]] = []
        """Told of each trained entry once, as soon as this rank has added the last to it."""
        self.before_update: list[Callable[[], None]] = []
        """Called once every sum is done, before clipping."""
        self.after_update: list[Callable[[], None]] = []

        zeros = partial(torch.zeros, dtype=torch.float64, device=ctx.device)
        self.loss, self.aux_loss = zeros(()), zeros(())
        self.statistics = {name: zeros(shape) for name, shape in model.statistics.items()}
        """Sums that the model and the objective declare by name; so far over this rank alone."""
        self._added_losses: list[Tensor] | None = None
        self._ctx = ctx
        self._model = model
        self._passes: dict[tuple[Chunk, int], _Pass] = {}
        self._postponed: dict[tuple[Chunk, int], list[Callable[[], None]]] = {}
        self._finished: Counter[Chunk] = Counter()
        self._unfinished = dict.fromkeys(ctx.ledger.trained() if training else [])
        self._is_last_pass = False

    def forward(self, chunk: Chunk, index: int, inputs: Sequence[Tensor] = ()) -> list[Tensor]:
        """Run micro-batch `index` through `chunk`, and return the next chunk's `inputs`."""
        mesh = self._ctx.mesh
        self._ctx.progress += 1
        # Seeded anew each time, so dropout needs no saved state and ignores the schedule's order.
        keys = "dropout", self.number, index + (self.draw << 32), chunk.layers.start
        _seed_torch(mesh.seed(*keys, differ=mesh.splitting(*TOKENS)), self._ctx.device)
        inputs = [
            x.detach().requires_grad_(self.training and x.is_floating_point()) for x in inputs
        ]
        # A plugin that changes the model may also change its loss on the way out.
        is_plain = not any(map(changes_model, self._ctx.stack.plugins))
        self.batches[index].extras[LOSS_SLOPE] = 1 / max(self.count, 1) if is_plain else None
        with torch.set_grad_enabled(self.training), self._watching_modules(chunk):
            self._added_losses = []
            output = self._model(self.batches[index], chunk, inputs)
            added, self._added_losses = self._added_losses, None
            objective = self._total_loss(output, added)
        for name, place, value in output.statistics:
            self.statistics[name][place] += value.detach()
        if self.training:
            self._passes[chunk, index] = _Pass(inputs, output.hidden, objective)
        else:
            self._finished[chunk] += 1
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
        self._ctx.progress += 1
        if part != "inputs":
            self._finished[chunk] += 1
        event = Backward(chunk, part, last=self._finished[chunk] == len(self.batches))
        self._is_last_pass = event.last and part == "all"
        notify(self.before_backward, event)
        if part == "weights":
            input_gradients = []
            for work in self._postponed.pop((chunk, index)):
                work()
        elif part == "inputs":
            with self._model.backlog.collect() as self._postponed[chunk, index]:
                input_gradients = _backpropagate(self._passes.pop((chunk, index)), gradients)
        else:
            input_gradients = _backpropagate(self._passes.pop((chunk, index)), gradients)
        self.batches[index].places.forget()
        notify(self.after_backward, event)
        if event.last:
            self._announce(self._entries_of(chunk))
        return input_gradients

    def check_complete(self) -> None:
        for chunk in self._ctx.chunks:
            if self._finished[chunk] != len(self.batches):
                raise LightronError(
                    f"the schedule finished {self._finished[chunk]} of the step's "
                    f"{len(self.batches)} micro-batches."
                )

    def _total_loss(self, output: Result, added: list[Tensor]) -> Tensor | None:
        """What backward starts from. The terms are also added to the step's figures."""
        extras = [output.extra_loss, *added]
        terms = [term / max(self.count, 1) for term in extras if term is not None]
        if output.aux_loss is not None:
            terms.append(output.aux_loss / max(self.rows, 1))
        for term in terms:
            self.aux_loss += term.detach()
        if output.loss is not None:
            self.loss += output.loss.detach()
            terms.append(output.loss / max(self.count, 1))
        return sum(terms[1:], terms[0]) if terms else None

    @contextmanager
    def _watching_modules(self, chunk: Chunk) -> Iterator[None]:
        modules: list[nn.Module] = []
        if self.training and self.gradients_final:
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
        notify(self.gradients_final, final)


def notify(subscribers: Iterable[Callable[..., None]], *arguments: Any) -> None:
    for subscriber in subscribers:
        subscriber(*arguments)


def _seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _backpropagate(saved: _Pass, gradients: Sequence[Tensor]) -> list[Tensor]:
    outputs = [tensor for tensor in saved.outputs if tensor.is_floating_point()]
    roots = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    if saved.objective is not None and saved.objective.requires_grad:
        roots.append((saved.objective, torch.ones_like(saved.objective)))
    if roots:
        torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
    inputs = [tensor for tensor in saved.inputs if tensor.requires_grad]
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
