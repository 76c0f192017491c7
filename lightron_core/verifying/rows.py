"""Made-up rows that are awkward to split."""

import random

import numpy as np

from lightron_core.batches import NO_TARGET, SIDE, Row
from lightron_core.config import Config
from lightron_core.model.objective import Objective


def awkward_row(config: Config, objective: Objective, vocab: int, place: int) -> Row:
    """Rows of uneven length with documents of any length, of which some have no target."""
    rng = random.Random(f"{config.training.seed} {place}")
    limit = config.training.seq_length
    per_example = 2 if objective.pairs else 1
    length = limit if place % 3 == 0 else rng.randint(1, limit)
    packed = config.dataset.packing != "none" and not config.dataset.cross_document
    sizes: list[int] = []
    while (room := length - sum(sizes)) > 0 or len(sizes) % per_example:
        if objective.pairs:
            sizes.append(rng.randint(1, max(1, room // 2 if packed else length)))
        else:
            sizes.append(
                rng.choice([room, rng.randint(1, room), rng.randint(1, room)]) if packed else room
            )
        if not packed and len(sizes) == per_example:
            break
    targets: list[int] = []
    for size in sizes:
        masked = rng.choice([0, rng.randint(0, size)]) if place % 3 else 0
        targets += [NO_TARGET] * masked + [rng.randrange(vocab) for _ in range(size - masked)]
    row = {
        "input_ids": np.array([rng.randrange(vocab) for _ in targets]),
        "targets": np.array(targets),
        "positions": np.concatenate([np.arange(size) for size in sizes]),
    }
    for name, column in objective.fields.items():
        row[name] = np.array([rng.uniform(*column.typical) for _ in targets])
    if objective.pairs:
        row[SIDE] = np.repeat(np.arange(len(sizes)) % 2, sizes)
    return row
