"""A small run with rollouts, and what its tests read of it."""

import json
import random
from uuid import uuid4

from helpers import stack, write_jsonl

from lightron_core.testing import tiny_config

EVEN = "lightron_core.testing.answering:share_of_even_ids"


def prompts_file(path, count=11, seed=0):
    rng = random.Random(seed)
    lengths = (rng.randint(1, 9) for _ in range(count))
    records = [
        {"input_ids": [rng.randrange(53) for _ in range(length)], "number": number}
        for number, length in enumerate(lengths)
    ]
    return write_jsonl(path, records)


def rl_config(folder, text="", family="llama", rollouts=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    usual = {"reward": EVEN, "group_size": 4, "max_new_tokens": 7, "stop": [3, 4, 17, 40, 41]}
    config = tiny_config(
        folder,
        stack(text),
        family,
        objective="policy-gradient",
        dataset={"name": prompts_file(folder / "prompts.jsonl"), "packing": "none"},
        training={"global_batch_size": 3, "total_steps": 3},
        rollouts=usual | (rollouts or {}),
    )
    return config.changed(**changes)


def answers_of(config, step):
    lines = (config.output_dir / f"rollouts/step-{step}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def targets_of(answer):
    return [label for label in answer["labels"] if label != -100]


def user_file(folder, code):
    """Each has a name of its own, since it becomes a module of this process."""
    (path := folder / f"user_{uuid4().hex}.py").write_text(code)
    return path
