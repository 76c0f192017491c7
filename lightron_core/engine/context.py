"""What every hook and event is given: one rank's share of the run."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from lightron_core.config import Config
from lightron_core.engine.activity import Activity
from lightron_core.engine.component import Component
from lightron_core.engine.group import Handle, Request
from lightron_core.engine.layout import Layout
from lightron_core.engine.ledger import Entry, Ledger
from lightron_core.engine.mesh import Mesh
from lightron_core.engine.protocols import Chunk
from lightron_core.released import ReleasedContext


class StackView(Protocol):
    """What a context shows of its stack."""

    events: Any
    """Each event, to be called with keywords."""
    communicate: Any

    @property
    def plugins(self) -> Sequence[Any]: ...
    @property
    def inexact(self) -> list[str]: ...
    @property
    def offloads_optimizer(self) -> bool: ...
    def model_changes(self) -> dict[str, Any]: ...
    def transports_after(self, plugin: Component) -> list[Any]: ...


class Context(ReleasedContext):
    """Plugins read it. What they may change of it is a seam."""

    def __init__(
        self,
        config: Config,
        stack: StackView,
        layout: Layout,
        model: Any,
        device: torch.device,
        store: dist.Store | None,
        *,
        is_resumed: bool = False,
        trained: "Context | None" = None,
    ) -> None:
        """For a second model, `trained` is the context of the first."""
        super().__init__()
        self.config = config
        """The run's config."""
        self.stack = stack
        """Its `plugins` are the instances, in order."""
        self.device = device
        """This rank's device."""
        self.dtype: torch.dtype = model.compute_dtype
        """The dtype of activations. Weights and gradient sums are in fp32 or better."""
        self.mesh = Mesh(layout, device, config.training.seed, self._communicate, store)
        """This rank's groups and random streams."""
        self.ledger = Ledger(model, self.mesh)
        """For each parameter, the part that this rank holds."""
        self.is_second_model = trained is not None
        """True for the frozen reference or teacher, which gets its own copy of the stack."""
        self.trained = trained
        """For such a model, the context of the one that is trained."""
        self.is_resumed = is_resumed
        """True if the run has a checkpoint, so that it needs no first values."""
        self.activity: Activity = trained.activity if trained else Activity()
        self.optional_entries: list[Entry] = []
        """After set-up: the trained ones that only attachments use."""

        # The seams.
        self.chunks = [Chunk(range(len(model.blocks())), first=True, last=True)]
        self.reads_data = True
        self.offloads_state = False
        self.without_adapters: Callable[[], AbstractContextManager[Any]] | None = None

    @property
    def state_device(self) -> torch.device:
        """Where trained weights, their gradients and the optimizer's state are kept."""
        is_on_host = self.offloads_state or self.stack.offloads_optimizer
        return torch.device("cpu") if is_on_host else self.device

    def count_micro_batches(self, rows: int, micro_batch_size: int | None = None) -> int:
        """How many micro-batches every rank runs in a step of `rows` rows."""
        sharers = math.prod(axis.size for axis in self.mesh.splitting("rows"))
        return math.ceil(
            rows / (sharers * (micro_batch_size or self.config.training.micro_batch_size))
        )

    def request_stop(self, reason: str) -> None:
        """Have the run save and end, as soon as the ranks next compare their totals.

        That is at the end of this step's passes or of this evaluation, or else of the next step.
        One rank's request is enough.
        """
        self.activity.stop_reason = reason

    def pass_on(self, plugin: Component, request: Request) -> Handle:
        """Give a request to the implementations of `communicate` that come after `plugin`'s."""
        arguments = {"ctx": self, "request": request}
        transports = self.stack.transports_after(plugin)
        answers = (hook.function(*map(arguments.get, hook.argnames)) for hook in transports)
        return next(answer for answer in answers if answer is not None)

    def _communicate(self, request: Request) -> Handle:
        start = partial(self.stack.communicate, ctx=self, request=request)
        return self.activity.follow(request, start)
