"""Makes a step run its first three micro-batches and its last, and replay the third for the rest.

The schedule still asks for every pass in its own order, so what a pipeline holds at once is real.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.parallel import Backward, Chunk, Step
from lightron_plugins.commands.plan.meter import Meter

# The first pass makes the gradients, and the second may be the first to leave sums in flight.
_SETTLED_AFTER = 3


class CannotAbridge(Exception):
    """The schedule asks for a pass before enough like it have run."""


@dataclass
class _Effect:
    rise: int
    change: int
    traffic: Counter[Any]
    results: list[tuple[torch.Size, torch.dtype]]


class Abridger:
    """Its `forward` and `backward` wrap the passes of one step."""

    def __init__(self, step: Step, meter: Meter, traffic: Counter[Any]) -> None:
        self._batches, self._meter, self._traffic = step.batches, meter, traffic
        self._effects: dict[Hashable, list[_Effect]] = defaultdict(list)
        self._replayed: dict[tuple[Chunk, int], list[Tensor]] = {}  # with what they keep alive

    def forward(self, run: Any, chunk: Chunk, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        effects = self._effects[chunk, self._batches[index]["input_ids"].shape, "forward"]
        if len(effects) < _SETTLED_AFTER or index == len(self._batches) - 1:
            return self._record(effects, partial(run, chunk, index, inputs))
        outputs = self._replay(effects[_SETTLED_AFTER - 1], [])
        self._replayed[chunk, index] = [*inputs, *outputs]
        return outputs

    def backward(
        self, run: Any, backward: Backward, index: int, gradients: Sequence[Tensor]
    ) -> list[Tensor]:
        chunk = backward.chunk
        effects = self._effects[chunk, self._batches[index]["input_ids"].shape, backward.part]
        if (chunk, index) not in self._replayed:
            return self._record(effects, partial(run, backward, index, gradients))
        if len(effects) < _SETTLED_AFTER or backward.last:
            raise CannotAbridge
        return self._replay(effects[_SETTLED_AFTER - 1], self._replayed[chunk, index])

    def _record(self, effects: list[_Effect], run: Callable[[], list[Tensor]]) -> list[Tensor]:
        meter = self._meter
        sent = self._traffic.copy()
        peak, before, meter.peak = meter.peak, meter.live, meter.live
        results = run()
        kinds = [(tensor.shape, tensor.dtype) for tensor in results]
        effects.append(
            _Effect(meter.peak - before, meter.live - before, self._traffic - sent, kinds)
        )
        meter.peak = max(peak, meter.peak)
        return results

    def _replay(self, effect: _Effect, released: list[Tensor]) -> list[Tensor]:
        meter, before = self._meter, self._meter.live
        released.clear()
        results = [torch.empty(shape, dtype=dtype) for shape, dtype in effect.results]
        meter.peak = max(meter.peak, before + effect.rise)
        meter.live = before + effect.change
        self._traffic.update(effect.traffic)
        return results
