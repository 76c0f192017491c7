"""An estimate of a step's time, and what bounds it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from lightron_plugins.commands.plan.machines import Machine

# Measured on a slow link: the share of each kind of traffic that compute does not hide.
_EXPOSED_STATE, _EXPOSED_ACTIVATIONS = 0.2, 0.5
HOST = "host"
"""The axis and the purpose of what is offloaded."""


class Transfer(NamedTuple):
    size: float
    crosses_machines: bool
    purpose: str
    axis: str = ""


class Timing(NamedTuple):
    seconds: float
    compute: float
    by_axis: Counter[str]
    """The seconds that each axis's link is busy."""
    state_by_axis: Counter[str]
    """The part of that for weights and their gradients."""

    @property
    def bound_by(self) -> str:
        busiest = self.by_axis.most_common(1)
        return busiest[0][0] if busiest and busiest[0][1] > self.compute else "compute"


def step_timing(
    flops: float, idle: float, transfers: Iterable[Transfer], machine: Machine
) -> Timing:
    compute = flops / (machine.tflops * 1e12 * machine.efficiency)
    by_axis: Counter[str] = Counter()
    state: Counter[str] = Counter()
    for size, crosses, purpose, axis in transfers:
        rate = machine.host_gb_per_s * 1e9 if purpose == HOST else machine.bytes_per_second(crosses)
        seconds: Any = size / rate
        by_axis[axis] += seconds
        state[axis] += seconds if purpose in ("gradient", "parameter") else 0
    activations = by_axis.total() - state.total()
    passes = max(compute + _EXPOSED_ACTIVATIONS * activations, activations) / (1 - idle)
    shorter, longer = sorted([passes, state.total()])
    return Timing(longer + _EXPOSED_STATE * shorter, compute, by_axis, state)
