"""Pipeline schedules as data: for each rank, the list of what it does, in order.

A schedule is a function of (ranks, stages, micro_batches). Stage s runs on rank s % ranks, unless
the schedule is shaped like a V or the config gives a `placement`.
"""

from collections import Counter, deque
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


def gpipe(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """All forwards, then all backwards. It holds the activations of every micro-batch."""
    return [_each("F", r, micro_batches) + _each("B", r, micro_batches) for r in range(ranks)]


def one_f_one_b(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """As idle as gpipe, but a rank holds at most as many micro-batches as there are stages."""
    plans = []
    for rank in range(ranks):
        forwards = _each("F", rank, micro_batches)
        backwards = _each("B", rank, micro_batches)
        # A rank runs ahead by one forward for each stage after it.
        plans.append(_three_phases(forwards, backwards, ahead=ranks - 1 - rank))
    return plans


def _three_phases(forwards: list[Action], backwards: list[Action], ahead: int) -> list[Action]:
    warm_up, later = forwards[:ahead], forwards[ahead:]
    steady = []
    for forward, backward in zip(later, backwards, strict=False):
        steady += [forward, backward]
    cool_down = backwards[len(later) :]
    return warm_up + steady + cool_down


def _each(kind: str, stage: int, micro_batches: int) -> list[Action]:
    return [Action(kind, stage, index) for index in range(micro_batches)]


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
        ahead = (len(own) - 1) * max(map(len, rounds)) + 2 * (ranks - 1 - rank)
        plans.append(_three_phases(forwards, backwards, ahead))
    return plans


def zero_bubble(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """1f1b with backward split (ZB-H1). No rank waits for W, so rank r leaves it r turns later."""
    plans = []
    for rank, plan in enumerate(one_f_one_b(ranks, stages, micro_batches)):
        actions = []
        weights = _each("W", rank, micro_batches)
        for action in plan:
            if action.kind == "F":
                actions.append(action)
                continue
            actions.append(action._replace(kind="I"))
            if action.micro_batch >= rank:
                actions.append(weights.pop(0))
        plans.append(actions + weights)
    return plans


def v_placement(ranks: int) -> list[int]:
    """The stages go down the ranks and up again. So the first rank has the embedding and the head,
    and the rank that holds its first stage's activations longest holds its second's shortest.
    """
    return [*range(ranks), *reversed(range(ranks))]


class _VPlan:
    """One rank's actions. It has two stages: `down`, on the way down the V, and `up`."""

    def __init__(self, rank: int, ranks: int, micro_batches: int) -> None:
        self.actions: list[Action] = []
        self.down = rank
        self.up = 2 * ranks - 1 - rank
        self._micro_batches = micro_batches
        self._forwards: Counter[int] = Counter()
        self._backwards: Counter[int] = Counter()
        self._postponed: deque[Action] = deque()

    def forward(self, stage: int) -> None:
        self._add(Action("F", stage, self._forwards[stage]))
        self._forwards[stage] += 1

    def backward(self, stage: int, postpone_weights: bool = False) -> None:
        micro_batch = self._backwards[stage]
        self._backwards[stage] += 1
        self._add(Action("I" if postpone_weights else "B", stage, micro_batch))
        if postpone_weights:
            self._postponed.append(Action("W", stage, micro_batch))

    def input_gradients(self, stage: int) -> None:
        self.backward(stage, postpone_weights=True)

    def weight_gradients(self) -> None:
        """The oldest that are still postponed."""
        self._add(self._postponed.popleft())

    def _add(self, action: Action) -> None:
        if action.micro_batch < self._micro_batches:  # a short step leaves out the last ones
            self.actions.append(action)


def zero_bubble_v(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """ZB-V (Qi et al., 2024): in 1f1b's memory, no rank is idle once it has begun."""
    count = max(micro_batches, 2 * ranks - 1)
    plans = []
    for rank in range(ranks):
        plan = _VPlan(rank, ranks, micro_batches)
        down, up = plan.down, plan.up
        below = ranks - rank
        # Warm up: forwards, until the first micro-batch has been down, up, and down again.
        for _ in range(2 * below - 1):
            plan.forward(down)
        for _ in range(rank):
            plan.forward(up)
            plan.forward(down)
        for _ in range(below):
            plan.forward(up)
            plan.input_gradients(up)
            plan.weight_gradients()
        # Steady: each stage in turn does a forward and a backward. `down` runs out first.
        forwards_left = count - (2 * below - 1) - rank
        for turn in range(forwards_left + below - 1):
            if turn < forwards_left:
                plan.forward(down)
            plan.input_gradients(down)
            plan.weight_gradients()
            plan.forward(up)
            plan.input_gradients(up)
            plan.weight_gradients()
        # Cool down: input gradients first, since other ranks wait for them.
        for _ in range(rank):
            plan.input_gradients(down)
            plan.input_gradients(up)
        for _ in range(below):
            plan.input_gradients(down)
            plan.weight_gradients()
        for _ in range(2 * rank):
            plan.weight_gradients()
        plans.append(plan.actions)
    return plans


def dualpipe_v(ranks: int, stages: int, micro_batches: int) -> list[list[Action]]:
    """DeepSeek's DualPipe, folded into a V. It splits backward only at a step's two ends."""
    count = max(micro_batches, 2 * ranks)
    plans = []
    for rank in range(ranks):
        plan = _VPlan(rank, ranks, micro_batches)
        down, up = plan.down, plan.up
        after = ranks - 1 - rank
        # Warm up: forwards, and then the first backwards of `up`.
        for _ in range(2 * after):
            plan.forward(down)
        for _ in range(rank + 1):
            plan.forward(down)
            plan.forward(up)
        for _ in range(after):
            plan.input_gradients(up)
            plan.weight_gradients()
            plan.forward(up)
        # Steady: each forward of one stage stands beside a backward of the other.
        forwards_left = count - 2 * ranks + rank + 1
        for turn in range(forwards_left + after):
            if turn < forwards_left:
                plan.forward(down)
            plan.backward(up)
            plan.forward(up)
            plan.backward(down)
        # Cool down: the second half of these backwards postpone their weight gradients.
        for turn, stage in enumerate([up, down] * (rank + 1)):
            plan.backward(stage, postpone_weights=turn > rank)
        for _ in range(after):
            plan.weight_gradients()
            plan.input_gradients(down)
        for _ in range(rank + 1):
            plan.weight_gradients()
        plans.append(plan.actions)
    return plans


V_SHAPED: dict[str, Schedule] = {"zero-bubble-v": zero_bubble_v, "dualpipe-v": dualpipe_v}
SCHEDULES: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
    **V_SHAPED,
}
