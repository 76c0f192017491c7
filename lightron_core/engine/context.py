"""What every hook is given: one rank's share of the run."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import nn

from lightron_core.engine.group import Handle, Request
from lightron_core.engine.ledger import Ledger
from lightron_core.engine.mesh import Mesh
from lightron_core.engine.protocols import Chunk, Trainable

if TYPE_CHECKING:
    from lightron_core.config import Config
    from lightron_core.engine.layout import Layout
    from lightron_core.engine.plugin import Plugin
    from lightron_core.engine.stack import Stack


class Context:
    def __init__(
        self,
        config: Config,
        stack: Stack,
        layout: Layout,
        model: Trainable,
        device: torch.device,
        store: dist.Store | None,
    ) -> None:
        self.config = config
        self.stack = stack
        self.device = device
        self.dtype = model.compute_dtype
        """The dtype of activations. Weights and gradient sums are in fp32 or better."""
        self.offloads_state = False
        """Set it to keep weights and optimizer state in host memory."""
        self.mesh = Mesh(layout, device, config.training.seed, self._communicate, store)
        self.ledger = Ledger(cast(nn.Module, model), self.mesh)
        self.chunks = [Chunk(range(len(model.blocks())), first=True, last=True)]
        """The runs of layers that this rank computes."""
        self.reads_data = True
        """Set it to False to get padding in `shard_batch`, and fill the batch in yourself."""
        self.facts: dict[str, float | str] = {}
        """What plugins want shown in the summary of a run or a plan."""
        self.warnings: list[str] = []
        """What they want the user warned of when the run starts."""
        self.work_factor = 1.0
        """For estimates of time: the compute that the stack does, over the least it could."""
        self.idle_share = 0.0
        """For estimates of time: the share of a step that the schedule leaves a rank idle."""
        self.is_second_model = False
        """True for the frozen reference or teacher, which gets its own copy of the stack."""
        self.is_resumed = False
        """True if the run has a checkpoint, so that it needs no first values."""
        self._changed_by: dict[str, set[nn.Module]] = {}
        self.without_adapters: Callable[[], AbstractContextManager[Any]] | None = None
        """Set it if, within such a context, the model computes as if nothing had been added."""
        self.after_evaluation: list[Callable[[dict[str, Any]], None]] = []
        """Append a function to be given each evaluation's line of metrics, on every rank."""
        self.before_save: list[Callable[[int], None]] = []
        """Append a function to be told the step of each checkpoint before its state is read."""
        self.stop_reason: str | None = None
        # What the watchdog reads, from its own thread.
        self._watched = self
        self.waiting_in: Request | None = None
        self.awaits_device = False
        self.last_started = ""
        self.progress = 0

    @property
    def _state_device(self) -> torch.device:
        """Where weights, gradients and the optimizer's state are kept."""
        return torch.device("cpu") if self.offloads_state else self.device

    def count_micro_batches(self, rows: int, micro_batch_size: int | None = None) -> int:
        """How many micro-batches every rank runs in a step of `rows` rows."""
        sharers = math.prod(axis.size for axis in self.mesh.splitting("rows"))
        return math.ceil(
            rows / (sharers * (micro_batch_size or self.config.training.micro_batch_size))
        )

    def request_stop(self, reason: str) -> None:
        """Have the run save and end, as soon as the ranks next compare their figures.

        That is at the end of this step's passes or of this evaluation, or else of the next step.
        One rank's request is enough.
        """
        self.stop_reason = reason

    def pass_on(self, plugin: Plugin, request: Request) -> Handle:
        """Give a request to the implementations of `communicate` that come after `plugin`'s."""
        arguments = {"ctx": self, "request": request}
        transports = self.stack.transports_after(plugin)
        answers = (hook.function(*map(arguments.get, hook.argnames)) for hook in transports)
        return next(answer for answer in answers if answer is not None)

    def _communicate(self, request: Request) -> Handle:
        watched = self._watched  # a second model's waits are shown in the first's context
        watched.waiting_in = request
        watched.last_started = request.describe()
        watched.progress += 1
        handle = self.stack.communicate(ctx=self, request=request)
        watched.waiting_in = None

        def finish() -> None:
            watched.waiting_in = request
            handle.wait()
            watched.waiting_in = None
            watched.progress += 1

        return Handle(finish)
