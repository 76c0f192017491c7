"""Checks a schedule by playing it through on paper, which also shows how long ranks stand idle.

The same timeline says when each receive is posted (transfers.py).
"""

from collections import Counter
from collections.abc import Sequence

from lightron_core.api import LightronError
from lightron_plugins.pp.schedules import Action

Plans = Sequence[Sequence[Action]]
DURATION = {"F": 1, "B": 2, "I": 1, "W": 1}


def as_message(action: Action) -> Action:
    """The name of what an action produces: the same for both ways to run backward."""
    return action._replace(kind="B") if action.kind == "I" else action


def awaited_by(action: Action, stages: int) -> Action | None:
    """The message from another stage that `action` needs."""
    if action.kind == "W":
        return None
    stage = action.stage - 1 if action.kind == "F" else action.stage + 1
    return as_message(action)._replace(stage=stage) if 0 <= stage < stages else None


def _needs(action: Action, stages: int) -> list[Action]:
    """What must be over before `action`: a message, and the same stage's pass before it."""
    awaited = awaited_by(action, stages)
    needs = [awaited] if awaited else []
    if action.kind != "F":
        needs.append(action._replace(kind="B" if action.kind == "W" else "F"))
    return needs


def check_complete(
    plans: Plans, ranks: int, stages: int, micro_batches: int, placement: Sequence[int] = ()
) -> None:
    placement = placement or [stage % ranks for stage in range(stages)]
    if len(plans) != ranks:
        raise LightronError(f"it has lists for {len(plans)} ranks, not for {ranks}")
    for rank, plan in enumerate(plans):
        found = Counter(plan)
        expected = Counter(
            Action(kind, stage, index)
            for stage in range(stages)
            if placement[stage] == rank
            for index in range(micro_batches)
            for kind in ("FIW" if Action("I", stage, index) in found else "FB")
        )
        if missing := list(expected - found):
            raise LightronError(f"rank {rank} lacks {missing[0]}")
        if extra := list(found - expected):
            raise LightronError(f"rank {rank} has {extra[0]} twice, or it is not that rank's")


def start_times(plans: Plans, stages: int) -> dict[Action, int]:
    """When each action starts, in forward passes of one stage, if messages take no time."""
    starts: dict[Action, int] = {}
    ends: dict[Action, int] = {}
    clocks, cursors = [0] * len(plans), [0] * len(plans)
    while len(starts) < sum(map(len, plans)):
        before = len(starts)
        stuck = []
        for rank, plan in enumerate(plans):
            while cursors[rank] < len(plan):
                action = plan[cursors[rank]]
                needs = _needs(action, stages)
                if missing := [need for need in needs if need not in ends]:
                    stuck.append(f"rank {rank} cannot do {action} before {missing[0]}")
                    break
                starts[action] = max([clocks[rank], *(ends[need] for need in needs)])
                clocks[rank] = ends[as_message(action)] = starts[action] + DURATION[action.kind]
                cursors[rank] += 1
        if len(starts) == before:
            raise LightronError(f"it would deadlock: {'; '.join(stuck)}")
    return starts


def idle_share(plans: Plans, stages: int) -> float:
    starts = start_times(plans, stages)
    span = max(start + DURATION[action.kind] for action, start in starts.items())
    return 1 - sum(DURATION[action.kind] for action in starts) / (span * len(plans))
