"""Checks for samplers and tasks. Each raises AssertionError."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

from lightron_core.engine.plugin import AxisOptions, Trait
from lightron_core.engine.stack import PLUGINS
from lightron_core.run.jobs import evaluate, run_training
from lightron_core.run.metrics import read_metrics
from lightron_core.testing.tiny import tiny_config


def _stack() -> list[Any]:
    """Two ranks of the first bundled plugin that has an axis along which it cuts weights."""
    name = next(
        name
        for name, plugin in PLUGINS.bundled().items()
        if Trait.CUTS_WEIGHTS in plugin.does and issubclass(plugin.options_model, AxisOptions)
    )
    return [{name: {"size": 2}}]


def share_of_even_ids(completion_ids: list[list[int]]) -> list[float]:
    return [sum(each % 2 == 0 for each in ids) / len(ids) for ids in completion_ids]


def check_sampler(choice: Any, gap: float = 1e-6) -> None:
    """Train on its answers under a stack. Their log-probabilities must be the trainer's."""
    with tempfile.TemporaryDirectory() as scratch:
        prompts = ({"input_ids": list(range(1, length))} for length in range(2, 9))
        (file := Path(scratch, "prompts.jsonl")).write_text("\n".join(map(json.dumps, prompts)))
        rollouts = {"reward": f"{__name__}:share_of_even_ids", "sampler": choice}
        config = tiny_config(
            Path(scratch),
            _stack(),
            "llama",
            objective="policy-gradient",
            dataset={"name": str(file), "packing": "none"},
            rollouts=rollouts | {"group_size": 3, "max_new_tokens": 6, "temperature": 0.8},
        )
        run_training(config)
        for line in read_metrics(config.output_dir):
            if not line.get("staleness") and not line["logprob_gap"] <= gap:
                raise AssertionError(
                    f"in step {line['step']}, its log-probabilities are "
                    f"{line['logprob_gap']:.1e} from the trainer's"
                )


def check_task(choice: Any, **changes: Any) -> dict[str, float]:
    """It must measure the same under a stack as alone. `changes` are as in `tiny_config`."""
    with tempfile.TemporaryDirectory() as scratch:
        config = tiny_config(Path(scratch), [], "llama", eval={"tasks": [choice]}, **changes)
        alone, stacked = evaluate(config), evaluate(config.changed(plugins=_stack()))
    if len(alone) < 2:
        raise AssertionError("it measures nothing")
    for name, value in alone.items():
        if not math.isclose(value, stacked.get(name, math.nan), rel_tol=1e-6):
            raise AssertionError(f"{name} is {value} alone, and {stacked.get(name)} under a stack")
    return alone
