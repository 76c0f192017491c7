"""Pipeline schedules as data: for each rank, the list of what it does, in order.

A schedule is a function of (ranks, stages, micro_batches). Stage s runs on rank s % ranks, unless
the config gives a `placement`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Action(NamedTuple):
    kind: str
    """F: forward. B: backward. Or backward in two parts, I for the inputs and W for the weights."""
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind}(stage {self.stage}, micro-batch {self.micro_batch})"


Schedule = Callable[[int, int, int], Sequence[Sequence[tuple[str, int, int]]]]


def _alternate(forwards: list[Action], backwards: list[Action], warm_up: int) -> list[Action]:
    """Some forwards, then one of each in turn, then the backwards that are left."""
    later = forwards[warm_up:]
    steady = [action for pair in zip(later, backwards, strict=False) for action in pair]
    return forwards[:warm_up] + steady + backwards[len(later) :]


def _each(kind: str, stage: int, micro_batches: int) -> list[Action]:
    return [Action(kind, stage, index) for index in range(micro_batches)]


def gpipe(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """All forwards, then all backwards. It holds the activations of every micro-batch."""
    return [_each("F", r, micro_batches) + _each("B", r, micro_batches) for r in range(ranks)]


def one_f_one_b(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """As idle as gpipe, but a rank holds at most as many micro-batches as there are stages."""
    return [
        _alternate(_each("F", r, micro_batches), _each("B", r, micro_batches), ranks - 1 - r)
        for r in range(ranks)
    ]


def interleaved(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """1f1b with several short stages on each rank, so that the pipeline fills sooner."""
    # Micro-batches go through a rank's stages in rounds, none smaller than the pipeline is long.
    count = max(1, micro_batches // ranks)
    rounds = [
        range(micro_batches * n // count, micro_batches * (n + 1) // count) for n in range(count)
    ]
    plans = []
    for rank in range(ranks):
        own = range(rank, stages, ranks)
        forwards = [Action("F", s, i) for batch in rounds for s in own for i in batch]
        backwards = [Action("B", s, i) for batch in rounds for s in reversed(own) for i in batch]
        warm_up = (len(own) - 1) * max(map(len, rounds)) + 2 * (ranks - 1 - rank)
        plans.append(_alternate(forwards, backwards, warm_up))
    return plans


def zero_bubble(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """1f1b with backward split (ZB-H1). No rank waits for W, so rank r leaves it r turns later."""
    plans = []
    for rank, plan in enumerate(one_f_one_b(ranks, stages, micro_batches)):
        actions, weights = [], _each("W", rank, micro_batches)
        for action in plan:
            actions.append(action._replace(kind="I") if action.kind == "B" else action)
            if action.kind == "B" and action.micro_batch >= rank:
                actions.append(weights.pop(0))
        plans.append(actions + weights)
    return plans


SCHEDULES: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
}
