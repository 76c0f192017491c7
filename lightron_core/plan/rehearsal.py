"""Runs one rank of the real stack on fake tensors, and counts its memory and its traffic."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightron_core.batches import Row
from lightron_core.config import Config
from lightron_core.engine.group import Handle, Request
from lightron_core.engine.hookspecs import hookimpl
from lightron_core.engine.messages import read_header
from lightron_core.engine.plugin import Plugin
from lightron_core.engine.stack import Stack
from lightron_core.engine.step import Step
from lightron_core.loading.source import ModelSource
from lightron_core.model.base import Model
from lightron_core.plan.abridged import AbridgedStep, CannotAbridge
from lightron_core.plan.meter import Meter
from lightron_core.run.assembly import assemble
from lightron_core.run.preflight import pretend_rank
from lightron_core.run.second_model import attach_second, resolve_second


class Route(NamedTuple):
    axis: str
    purpose: str
    ranks: tuple[int, ...]
    """Groups along different parts of one axis share its name, but not its links."""


@dataclass
class Figures:
    """Of one rank in one step, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    peak: int
    traffic: Counter[Route]
    on_host: int = 0
    """The state that a plugin offloads from the device."""


class _SilentNetwork(Plugin):
    """Takes torch.distributed's place. Other stages' activations are shaped like this one's."""

    def __init__(self, headers: dict[int, Tensor]) -> None:
        super().__init__("plan", "plan", None)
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


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _full_row(model: Model, length: int) -> Row:
    row = {name: np.zeros(length) for name in ("input_ids", "targets", *model.extra_fields)}
    return row | {"positions": np.arange(length)}


def rehearse(
    config: Config, source: ModelSource, rank: int, ranks: int, headers: dict[int, Tensor]
) -> Figures:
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
) -> Figures:
    network = _SilentNetwork(headers)
    meter = Meter()
    with pretend_rank(rank, ranks), torch.compiler.set_stance("force_eager"):
        trainer = assemble(
            config, source, torch.device("cpu"), stack=Stack(config.plugins, network)
        )
        second = attach_second(trainer, resolve_second(trainer, source), None, network)
        ledger = trainer.ctx.ledger
        row = _full_row(trainer.model, config.training.seq_length)
        parts = trainer.deal(range(config.training.global_batch_size))
        step = trainer.start_step(1, [[row] * len(part) for part in parts], training=True)
        with meter:
            for each in filter(None, (trainer, second)):
                each.allocate()
            moments = [
                m for entry in ledger.trained() for m in trainer.optimizer.moments(entry).values()
            ]
            same = trainer.ctx, trainer.model, 1, step.batches, 1, 1, True, step.started
            step = AbridgedStep(meter, network.traffic, *same) if abridged else Step(*same)
            trainer.run_passes(step)
            trainer.sum_figures(step, stop=False)
    held = [*ledger.held(), *(second.ctx.ledger.held() if second else ())]
    weights, gradients = (_bytes(e.tensor for e in each) for each in (held, ledger.trained()))
    traffic = network.traffic
    if trainer.ctx.offloads_state and config.training.device != "cpu":
        # Gradients go too, but not all may exist at the peak, so they stay counted.
        state = weights + _bytes(moments)
        return Figures(0, gradients, 0, meter.peak - state, traffic, on_host=state + gradients)
    return Figures(weights, gradients, _bytes(moments), meter.peak, traffic)
