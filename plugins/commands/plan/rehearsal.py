"""Runs one rank of the real stack on fake tensors, and counts its memory and its traffic."""

import random
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightron_core import Config
from lightron_core.api.data import Attachment, with_attachments
from lightron_core.api.family import Model
from lightron_core.api.parallel import Handle, Plugin, Request, Step, Trait, hookimpl, seams
from lightron_core.api.tools import (
    ModelSource,
    Stack,
    assemble,
    attach_second,
    pretend_rank,
    read_header,
    resolve_second,
)
from lightron_plugins.commands.plan.abridged import Abridger, CannotAbridge
from lightron_plugins.commands.plan.meter import Meter
from lightron_plugins.commands.plan.timing import HOST


class Route(NamedTuple):
    axis: str
    purpose: str
    ranks: tuple[int, ...]
    """Groups along different parts of one axis share its name, but not its links."""


@dataclass
class Usage:
    """Of one rank in one step, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    peak: int
    traffic: Counter[Route]
    on_host: int = 0
    """What plugins offload from the device."""


class SilentNetwork(Plugin):
    """Takes torch.distributed's place. Other stages' activations are shaped like this one's."""

    def __init__(self, headers: dict[int, Tensor]) -> None:
        super().__init__("network", "plan", None)
        self.traffic: Counter[Route] = Counter()
        self._headers = headers

    @hookimpl(wrapper=True, specname="communicate")
    def count(self, request: Request) -> Any:
        group = request.group
        self.traffic[Route(group.name, request.purpose, group.ranks)] += request.bytes_sent
        return (yield)

    @hookimpl
    def communicate(self, request: Request) -> Handle:
        if request.purpose == "shape":
            self._headers |= {read_header(header)[0]: header for _, header in request.sends}
            for _, header in request.receives:
                header.copy_(self._headers[read_header(header)[0]])
        # As long as a real handle lives, so do its buffers.
        return Handle(lambda: request)


class Metered(Plugin):
    """Runs a step's passes on fake tensors. Its rows are made before that, and stay real."""

    does = (Trait.ONLY_WATCHES,)
    allows_deferred_loss = True

    def __init__(self, meter: Meter, traffic: Counter[Route], abridges: bool) -> None:
        super().__init__("meter", "plan", None)
        self._meter, self._traffic, self._abridges = meter, traffic, abridges

    @hookimpl(wrapper=True)
    def schedule_step(self, step: Step) -> Generator[None, bool, bool]:
        if step.training and self._abridges:
            abridger = Abridger(step, self._meter, self._traffic)
            seams.forward_pass.wrap(step, abridger.forward, by=self)
            seams.backward_pass.wrap(step, abridger.backward, by=self)
        with self._meter:
            return (yield)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _full_row(model: Model, source: ModelSource, length: int, number: int) -> dict[str, np.ndarray]:
    """With as many pictures as the start of the data has for so many tokens."""
    row = {name: np.zeros(length) for name in ("input_ids", "targets", *model.extra_fields)}
    attached: dict[int, Attachment] = {}
    processor, rng, start = source.processor, random.Random(number), 0
    while source.has_tower and processor:
        picture = replace(processor.made_up(rng), digest=f"{number} {start}")
        has_enough = sum(e.cost for e in attached.values()) >= processor.cost_per_token * length
        if has_enough or start + picture.length > length:
            break
        attached[start] = picture
        row["input_ids"][start : start + picture.length] = processor.placeholder_id
        start += picture.length + 1
    return with_attachments(row | {"positions": np.arange(length)}, attached, np.arange(length))


def rehearse(
    config: Config, source: ModelSource, rank: int, ranks: int, headers: dict[int, Tensor]
) -> Usage:
    """One step on full rows. Rehearse the first stage first: `headers` carries its shapes on."""
    try:
        return _rehearse(config, source, rank, ranks, headers, abridged=True)
    except CannotAbridge:
        return _rehearse(config, source, rank, ranks, headers, abridged=False)


def _rehearse(
    config: Config,
    source: ModelSource,
    rank: int,
    ranks: int,
    headers: dict[int, Tensor],
    abridged: bool,
) -> Usage:
    network = SilentNetwork(headers)
    meter = Meter(on_copy=lambda size: network.traffic.update({Route(HOST, HOST, (rank,)): size}))
    stand_ins = network, Metered(meter, network.traffic, abridged)
    with pretend_rank(rank, ranks), torch.compiler.set_stance("force_eager"):
        stack = Stack(config.plugins, *stand_ins)
        trainer = assemble(config, source, torch.device("cpu"), stack=stack).trainer
        second = attach_second(trainer, resolve_second(trainer, source), None, *stand_ins)
        ledger = trainer.ctx.ledger
        with meter:
            for each in filter(None, (trainer, second)):
                each.allocate()
            moments = [m for e in ledger.trained() for m in trainer.optimizer.moments(e).values()]
        full_row = partial(_full_row, trainer.model, source, config.training.seq_length)
        alike = list(map(full_row, range(config.training.micro_batch_size)))
        total = config.training.global_batch_size
        rows = [alike[: len(part)] for part in trainer.deal(range(total))]
        step = trainer.forward_backward(1, rows, total)
        with meter:
            trainer.sum_totals(step)
    held = [*ledger.held(), *(second.ctx.ledger.held() if second else ())]
    weights, gradients = (_bytes(e.tensor for e in each) for each in (held, ledger.trained()))
    traffic, state = network.traffic, _bytes(moments)
    if config.training.device == "cpu":
        return Usage(weights, gradients, state, meter.peak + meter.host_peak, traffic)
    if trainer.ctx.offloads_state:
        # Gradients go too, but not all may exist at the peak, so they stay counted.
        on_host = weights + state + gradients + meter.host_peak
        return Usage(0, gradients, 0, meter.peak - weights - state, traffic, on_host)
    if stack.offloads_optimizer:
        weights, gradients, state = _bytes(e.parameter for e in held), 0, 0
    return Usage(weights, gradients, state, meter.peak, traffic, meter.host_peak)
