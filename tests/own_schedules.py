"""Pipeline schedules as users write them, right and wrong."""


def backwards_in_reverse(ranks, stages, micro_batches):
    """gpipe, but odd ranks take their micro-batches from the other end."""

    def plan(rank):
        order = list(range(micro_batches))[:: -1 if rank % 2 else 1]
        return [(kind, rank, index) for kind in "FIW" for index in order]

    return [plan(rank) for rank in range(ranks)]


def deadlocking(ranks, stages, micro_batches):
    plans = backwards_in_reverse(ranks, stages, micro_batches)
    plans[0] = [(kind, 0, index) for index in range(micro_batches) for kind in "FB"]
    return plans


def forgetful(ranks, stages, micro_batches):
    return [plan[:-1] for plan in backwards_in_reverse(ranks, stages, micro_batches)]


def v_shaped(ranks, stages, micro_batches):
    """Every forward and then every backward pass, for the placement [0, 1, 1, 0]."""
    order = [("F", s) for s in range(stages)] + [("B", s) for s in reversed(range(stages))]
    return [
        [
            (kind, s, i)
            for kind, s in order
            if rank == min(s, stages - 1 - s)
            for i in range(micro_batches)
        ]
        for rank in range(ranks)
    ]
