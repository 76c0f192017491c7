"""Made-up rows that are awkward to split."""

import random
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lightron_core import Config
from lightron_core.api.data import Processor, with_attachments
from lightron_core.api.family import NO_TARGET
from lightron_core.api.learning import SIDE, Objective


def awkward_row(
    config: Config,
    objective: Objective,
    vocab: int,
    shares: bool,
    processor: Processor | None,
    number: int,
) -> dict[str, Any]:
    """Rows of uneven length with documents of any length, of which some have no target.

    If it `shares`, four rows in turn have the same tokens before their documents' first targets.
    """
    rng = random.Random(f"{config.training.seed} {number}")
    limit = config.training.seq_length
    per_example = objective.documents_per_example
    length = limit if number % 3 == 0 else rng.randint(1, limit)
    packed = config.dataset.packing != "none" and not config.dataset.cross_document
    sizes: list[int] = []
    while (room := length - sum(sizes)) > 0 or len(sizes) % per_example:
        if per_example > 1:
            sizes.append(rng.randint(1, max(1, room // per_example if packed else length)))
        else:
            sizes.append(
                rng.choice([room, rng.randint(1, room), rng.randint(1, room)]) if packed else room
            )
        if not packed and len(sizes) == per_example:
            break
    targets: list[int] = []
    prompts: list[int | None] = []
    for size in sizes:
        masked = rng.choice([0, rng.randint(0, size)]) if number % 3 else 0
        targets += [NO_TARGET] * masked + [rng.randrange(vocab) for _ in range(size - masked)]
        shared = random.Random(f"{config.training.seed} prompt {number // 4}")
        prompts += [shared.randrange(vocab) if shares and n < masked else None for n in range(size)]
    row = {
        "input_ids": np.array([rng.randrange(vocab) if each is None else each for each in prompts]),
        "targets": np.array(targets),
        "positions": np.concatenate([np.arange(size) for size in sizes]),
    }
    for name, column in objective.fields.items():
        row[name] = np.array([rng.uniform(*column.typical) for _ in targets])
    if per_example > 1:
        row[SIDE] = np.repeat(np.arange(len(sizes)) % per_example, sizes)
    return _with_pictures(row, sizes, processor, rng) if processor else row


def _with_pictures(
    row: dict[str, Any], sizes: list[int], processor: Processor, rng: random.Random
) -> dict[str, Any]:
    """A document gets up to two, or none, each with a token of text before and after it."""
    ids, attached = row["input_ids"], {}
    ids[ids == processor.placeholder_id] = 0
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        for _ in range(rng.choice([0, 1, 1, 2])):
            picture = processor.made_up(rng)
            if (room := stop - start - picture.length - 2) >= 0:
                start += 1 + rng.randint(0, room // 2)
                attached[start] = picture
                ids[start : start + picture.length] = processor.placeholder_id
                row["targets"][start - 1 : start + picture.length - 1] = NO_TARGET
                start += picture.length
    return with_attachments(row, attached, np.arange(len(ids)))
