"""A run's phases, the rows of each step, and its length in steps."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise

from lightron_core.config.schema import Config


class PhaseSchedule:
    """Rows are numbered through the whole run, so a step's follow on from the step's before."""

    def __init__(self, config: Config) -> None:
        by_phase = config.by_phase()
        self.starts, self.configs = list(by_phase), list(by_phase.values())
        self.first_rows = [0]
        for phase, (start, end) in zip(self.configs, pairwise(self.starts), strict=False):
            rows = (end - start) * phase.training.global_batch_size
            self.first_rows.append(self.first_rows[-1] + rows)

    def phase_of(self, step: int) -> int:
        return max(0, bisect_right(self.starts, step) - 1)

    def at(self, step: int) -> Config:
        """The config with the values that hold at `step`."""
        return self.configs[self.phase_of(step)]

    def rows(self, step: int) -> range:
        phase = self.phase_of(step)
        size = self.configs[phase].training.global_batch_size
        first = self.first_rows[phase] + (step - self.starts[phase]) * size
        return range(first, first + size)

    def steps_to_reach(self, amount: float, of_a_row: Callable[[Config], int]) -> int:
        """The first step by whose end the rows add up to `amount`."""
        for start, end, phase in zip(
            self.starts, [*self.starts[1:], math.inf], self.configs, strict=True
        ):
            of_a_step = phase.training.global_batch_size * of_a_row(phase)
            last = start - 1 + math.ceil(round(amount / of_a_step, 9))
            if last < end:
                break
            amount -= (end - start) * of_a_step
        return max(1, last)

    @property
    def has_stream(self) -> bool:
        return any(phase.dataset.streaming for phase in self.configs)

    @property
    def longest_row(self) -> int:
        return max(phase.training.seq_length for phase in self.configs)


def in_steps(config: Config, epoch_rows: int | None = None) -> Config:
    """`config` with its length and warm-up in steps. A length in epochs waits for `epoch_rows`."""
    training = config.training
    schedule = PhaseSchedule(config)
    if training.total_tokens:
        steps = schedule.steps_to_reach(
            training.total_tokens, lambda each: each.training.seq_length
        )
    elif training.epochs and epoch_rows:
        steps = schedule.steps_to_reach(training.epochs * epoch_rows, lambda _: 1)
    elif training.epochs or training.warmup_fraction is None:
        return config
    else:
        steps = training.total_steps
    share = training.warmup_fraction
    warmup = training.warmup_steps if share is None else math.ceil(round(share * steps, 9))
    return config.changed(training={"total_steps": steps, "warmup_steps": warmup})
