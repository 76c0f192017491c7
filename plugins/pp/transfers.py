"""When each rank posts its receives, and the proof that no rank then waits for ever.

Each direction between two neighbours has a group of its own, whose messages match in order. Under
NCCL a send ends only once its receive is posted, and any action may wait for all that its device
has begun, as autotuning and freeing memory do. So a receive must come neither too late, or the
sender stands still, nor too early, or the receiver does.

A rank therefore posts a receive before the first action that starts, on paper, once the message has
been sent. Then each action waits only for actions that start before it, which cannot form a circle.
"""

from collections import Counter
from typing import NamedTuple

from lightron_core.api import LightronError
from lightron_plugins.pp.schedules import Action
from lightron_plugins.pp.timeline import DURATION, Plans, as_message, awaited_by, start_times


class Turn(NamedTuple):
    """A rank posts `receives`, runs `action`, and sends its result if another rank needs it."""

    receives: list[Action]
    action: Action


class Routes:
    """Who makes each message, and who reads it."""

    def __init__(self, plans: Plans, stages: int) -> None:
        self._rank_of = {action.stage: rank for rank, plan in enumerate(plans) for action in plan}
        self._readers = {awaited_by(action, stages): action for plan in plans for action in plan}

    def sender(self, message: Action) -> int:
        return self._rank_of[message.stage]

    def reader(self, message: Action) -> Action | None:
        return self._readers.get(message)

    def receiver(self, message: Action) -> int | None:
        """The rank that it travels to, if it leaves its sender."""
        reader = self.reader(message)
        rank = reader and self._rank_of[reader.stage]
        return None if rank == self.sender(message) else rank


def with_receives(plans: Plans, stages: int) -> list[list[Turn]]:
    starts = start_times(plans, stages)
    routes = Routes(plans, stages)
    coming: list[list[tuple[int, Action]]] = [[] for _ in plans]
    for action, start in starts.items():
        if (receiver := routes.receiver(as_message(action))) is not None:
            coming[receiver].append((start + DURATION[action.kind], as_message(action)))
    programs = []
    for plan, messages in zip(plans, coming, strict=True):
        messages.sort(reverse=True)
        program = []
        for action in plan:
            program.append(Turn([], action))
            while messages and messages[-1][0] <= starts[action]:
                program[-1].receives.append(messages.pop()[1])
        programs.append(program)
    return programs


def check_transfers(programs: list[list[Turn]], stages: int) -> None:
    """Play the turns through with each action waiting until its rank's transfers are all over."""
    routes = Routes([[turn.action for turn in program] for program in programs], stages)
    ends: Counter[Action] = Counter()  # of each message's two, how many are posted
    posted: list[list[Action]] = [[] for _ in programs]
    cursors = [0] * len(programs)

    def post(rank: int, messages: list[Action]) -> None:
        posted[rank] += messages
        ends.update(messages)

    for rank, program in enumerate(programs):
        post(rank, program[0].receives if program else [])
    while waiting := [r for r, program in enumerate(programs) if cursors[r] < len(program)]:
        free = [rank for rank in waiting if all(ends[message] == 2 for message in posted[rank])]
        if not free:
            stuck = (
                f"rank {rank} waits to transfer {next(m for m in posted[rank] if ends[m] < 2)}"
                for rank in waiting
            )
            raise LightronError(f"it would deadlock: {'; '.join(stuck)}")
        for rank in free:
            result = as_message(programs[rank][cursors[rank]].action)
            posted[rank] = []
            post(rank, [] if routes.receiver(result) is None else [result])
            cursors[rank] += 1
            if cursors[rank] < len(programs[rank]):
                post(rank, programs[rank][cursors[rank]].receives)
