"""A config that is quick to run and awkward to split."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightron_core.config import Config, parse_config
from lightron_core.config.options import PluginChoice
from lightron_core.data.form import FORMS
from lightron_core.engine.trainer import Trainer
from lightron_core.model.base import Model
from lightron_core.model.family import FAMILIES
from lightron_core.model.objective import OBJECTIVES, Objective
from lightron_core.run.models import RankModels
from lightron_core.run.world import World

_MODEL = {
    "vocab_size": 53,
    "hidden_size": 24,
    "intermediate_size": 29,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 6,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
}


def _model(family: str, changes: dict[str, Any]) -> dict[str, Any]:
    own = FAMILIES.find(family).component.test_config if family in FAMILIES.installed() else {}
    values = {k: v for k, v in (_MODEL | own.get("text_config", own)).items() if v is not None}
    if "text_config" in own:
        return {"model_type": family, **own, "text_config": values | changes}
    return {"model_type": family, **values, **changes}


def _examples(objective: Objective) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)

    def tokens(least: int, most: int) -> list[int]:
        return [rng.randrange(53) for _ in range(rng.randint(least, most))]

    for _ in range(60):
        if record := FORMS.find(objective.example_form).component.made_up_record(tokens):
            yield record
            continue
        ids = tokens(2, 30)
        masked = rng.choice([0, rng.randrange(len(ids))])
        columns = objective.fields.values()
        numbers: dict[str, Any] = {
            column.name: [rng.uniform(*column.typical) for _ in ids] for column in columns
        }
        numbers |= {column.name: rng.random() < 0.5 for column in columns if column.is_boolean}
        yield {"input_ids": ids, "labels": [-100] * masked + ids[masked:], **numbers}


def tiny_config(
    folder: Path, plugins: list[Any], family: str = "qwen3_moe", **changes: Any
) -> Config:
    """A run in `folder`, in fp64 on packed token ids. `changes` update sections of the config,
    and `model_config` the keys of the model's own.
    """
    folder.mkdir(parents=True, exist_ok=True)
    choice = PluginChoice.model_validate(changes.get("objective", "next-token"))
    objective = OBJECTIVES.make(choice, "objective")
    columns = "".join(f"-{column.name}" for column in objective.fields.values())
    form = "" if objective.example_form == Objective.example_form else f"-{objective.example_form}"
    if not (data := folder / f"tiny{form or columns}.jsonl").exists():
        data.write_text("".join(json.dumps(example) + "\n" for example in _examples(objective)))
    model = _model(family, changes.pop("model_config", {}))
    values = {
        "output_dir": folder / "run",
        "plugins": plugins,
        "model": {"config": model},
        "dataset": {"name": str(data)},
        "training": {
            "seq_length": 23,
            "global_batch_size": 7,
            "micro_batch_size": 2,
            "total_steps": 4,
            "learning_rate": 0.01,
            "lr_schedule": "constant",
            "eps": 0.01,
            "precision": "fp64",
            "device": "cpu",
            "hang_timeout": 120,
        },
    }
    return parse_config(values).changed(**changes)


def make_trainer(world: World, config: Config) -> Trainer[Model]:
    """Within `run_ranks`: this rank's model under the config's stack, with its first weights."""
    models = RankModels(world, config)
    models.start_afresh()
    return models.trainer
