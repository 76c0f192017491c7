"""A step that runs its first three micro-batches and its last, and replays the third for the rest.

The schedule still asks for every pass in its own order, so what a pipeline holds at once is real.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightron_core.engine.protocols import Chunk
from lightron_core.engine.step import Part, Step
from lightron_core.plan.meter import Meter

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


class AbridgedStep(Step):
    def __init__(self, meter: Meter, traffic: Counter[Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._meter, self._traffic = meter, traffic
        self._effects: dict[Hashable, list[_Effect]] = defaultdict(list)
        self._replayed: dict[tuple[Chunk, int], list[Tensor]] = {}  # with what they keep alive

    def forward(self, chunk: Chunk, index: int, inputs: Sequence[Tensor] = ()) -> list[Tensor]:
        effects = self._effects[chunk, self.batches[index]["input_ids"].shape, "forward"]
        if len(effects) < _SETTLED_AFTER or index == len(self.batches) - 1:
            return self._record(effects, partial(super().forward, chunk, index, inputs))
        outputs = self._replay(effects[_SETTLED_AFTER - 1], [])
        self._replayed[chunk, index] = [*inputs, *outputs]
        return outputs

    def backward(
        self, chunk: Chunk, index: int, gradients: Sequence[Tensor] = (), part: Part = "all"
    ) -> list[Tensor]:
        effects = self._effects[chunk, self.batches[index]["input_ids"].shape, part]
        if (chunk, index) not in self._replayed:
            return self._record(effects, partial(super().backward, chunk, index, gradients, part))
        if part != "inputs":
            self._finished[chunk] += 1
        if len(effects) < _SETTLED_AFTER or self._finished[chunk] == len(self.batches):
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
