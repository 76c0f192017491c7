"""Writes the pages and the schema that follow from the code. `make docs` runs it."""

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

from api_reference import api_reference, one_line
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from lightron_core import LightronError
from lightron_core.api import Component
from lightron_core.api.family import LastResort
from lightron_core.api.tools import KINDS
from lightron_core.config import data, schema, training
from lightron_core.config.options import Options
from lightron_core.config.yaml_reader import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES
from lightron_core.loading.source import resolve_model
from lightron_core.run.preflight import dry_run
from lightron_core.testing import tiny_config
from lightron_plugins.commands.plan.machines import Machine
from lightron_plugins.tasks.bundled_rewards import BUNDLED
from lightron_plugins.tasks.options import OverlongPenalty, RolloutOptions

INTRODUCTION = f"""\
# Configuration

<!-- Written by docs/generate.py. Change the docstrings of the options, and run `make docs`. -->

A config is a YAML or JSON file; `lightron init` prints one to start from. `model` and `dataset` are
required, and an unknown or repeated key is an error. Relative paths start at the working directory.

Any key can be changed on the command line, where the value is YAML. A plugin's options are reached
by its name or index:

```sh
lightron init > run.yaml
lightron train run.yaml training.learning_rate=1e-3 'plugins=[tp]' plugins.tp.size=2
```

`3e-4` is a number, `no` is a word and `010` is ten. Anchors and `<<` work; tags do not. A file may
have {MAX_CHARACTERS // 1024} KiB, {MAX_DEPTH} levels and {MAX_VALUES:,} values with its aliases expanded.

For completion in an editor, begin the file with
`# yaml-language-server: $schema=PATH/TO/docs/config.schema.json`.
"""

SECTIONS = {
    "Top level": schema.Config,
    "`model`": schema.ModelOptions,
    "`dataset`": data.DatasetOptions,
    "`eval`": data.EvalOptions,
    "`training`": training.TrainingOptions,
    "`training.parameter_groups`": training.ParameterGroup,
    "`phases`": training.Phase,
    "`rollouts`": RolloutOptions,
    "`rollouts.overlong_penalty`": OverlongPenalty,
    "`checkpoint`": schema.CheckpointOptions,
    "`logging`": schema.LoggingOptions,
    "`logging.wandb`": schema.WandbOptions,
}


IN_FULL = {
    "Plugins": KINDS["plugin"].bundled(),
    "Objectives": KINDS["objective"].bundled(),
    "Optimizers": KINDS["optimizer"].bundled(),
    "Rewards": BUNDLED,
    "Samplers": KINDS["sampler"].bundled(),
    "Tasks": {n: each for n, each in KINDS["task"].bundled().items() if "evaluate" in vars(each)},
}
BRIEFLY = {"source": "Sources", "form": "Forms", "kernel": "Kernel sets", "reporter": "Reporters"}


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = getattr(field.default, "pattern", field.default)
    if isinstance(value, BaseModel):  # a choice shows its name, and a section is empty
        value = getattr(value, "name", {})
    elif isinstance(value, list):
        value = [getattr(each, "name", each) for each in value]
    return f"`{json.dumps(value, default=str)}`"


def table(options: type[Options]) -> str:
    rows = []
    for key, field in options.model_fields.items():
        if not field.description:
            continue
        meaning = " ".join(field.description.split())
        if choices := options.model_json_schema()["properties"][key].get("enum"):
            meaning += f" One of {', '.join(f'`{each}`' for each in choices)}."
        rows.append(f"| `{key}` | {default_of(field)} | {meaning} |\n")
    if not rows:
        return "It has no options.\n"
    return "| key | default | meaning |\n| --- | --- | --- |\n" + "".join(rows)


def brief_row(name: str, component: type[Component]) -> str:
    options = ", ".join(f"`{key}`" for key in component.options_model.model_fields)
    return f"| `{name}` | {one_line(component.__doc__)} | {options} |\n"


def reference() -> str:
    parts = [INTRODUCTION, *(f"## {title}\n\n{table(each)}" for title, each in SECTIONS.items())]
    for title, components in IN_FULL.items():
        parts.append(f"## {title}\n")
        first_with: dict[type[Options], str] = {}
        for name, each in components.items():
            first = first_with.setdefault(options := each.options_model, name)
            is_new = first == name or len(options.model_fields) < 2
            keys = table(options) if is_new else f"Its options are those of `{first}`.\n"
            parts.append(f"### `{name}`\n\n{inspect.getdoc(each)}\n\n{keys}")
    for kind, title in BRIEFLY.items():
        rows = (brief_row(name, each) for name, each in KINDS[kind].bundled().items())
        parts.append(f"## {title}\n\n| name | is | options |\n| --- | --- | --- |\n{''.join(rows)}")
    parts.append(f"## A machine for `lightron plan`\n\n{Machine.__doc__}\n\n{table(Machine)}")
    return "\n".join(parts)


def own_schema(options: type[Options]) -> dict[str, Any]:
    """Its references go to the definitions of the whole. A reward may be any function."""
    found = options.model_json_schema()
    found.pop("$defs", None)
    if reward := found["properties"].get("reward"):
        reward |= {"type": ["string", "object", "array"], "items": {}}
    return found


def choice_schema(kind: str) -> dict[str, Any]:
    options = {
        name: {"anyOf": [own_schema(each.options_model), {"type": "null"}]}
        for name, each in KINDS[kind].bundled().items()
    }
    item = {"type": "object", "minProperties": 1, "maxProperties": 1, "properties": options}
    return {"anyOf": [{"type": "string", "examples": [*options]}, item]}


CHOICES = {"source": "source", "form": "form", "tasks": "task", "sampler": "sampler"}
CHOICES |= dict.fromkeys(["reporters", "default_reporters"], "reporter")


def name_choices(value: dict[str, Any], kind: str) -> None:
    """pydantic gives the choices of all kinds one definition."""
    if value.pop("$ref", None):
        value |= choice_schema(kind)
    for inner in (*value.get("anyOf", ()), value.get("items")):
        if inner and "PluginChoice" in str(inner):
            name_choices(inner, kind)


def rollouts_schemas() -> dict[str, Any]:
    rollouts = own_schema(RolloutOptions)
    return {"RolloutOptions": rollouts, "OverlongPenalty": OverlongPenalty.model_json_schema()}


def json_schema() -> str:
    whole = schema.Config.model_json_schema()
    whole["$defs"]["PluginChoice"] = choice_schema("plugin")
    whole["$defs"]["ModelOptions"]["properties"]["family"]["anyOf"][0] = choice_schema("family")
    for kind in ("objective", "optimizer"):
        del whole["properties"][kind]["$ref"]
        whole["properties"][kind] |= choice_schema(kind)
    whole["$defs"] |= rollouts_schemas()
    whole["properties"]["rollouts"]["anyOf"][0] = {"$ref": "#/$defs/RolloutOptions"}
    for section in whole["$defs"].values():
        for key, kind in CHOICES.items():
            if value := section.get("properties", {}).get(key):
                name_choices(value, kind)
    name_choices(whole["properties"]["kernels"], "kernel")
    whole["$defs"]["LoggingOptions"]["properties"]["wandb"]["anyOf"].append({"type": "boolean"})
    return json.dumps(whole, indent=1) + "\n"


FAMILIES = """\
# Families

<!-- Written by docs/generate.py. -->

These run on Lightron's own blocks. Each cell is the result of applying that plugin to the family's
test model; `-` means that it has no experts. `make test-slow` holds each to one process, and to transformers.

{table}

Any other causal model of transformers trains through its own module, under `ddp`, `fsdp2`, `lora`,
`recompute`, `trace` and the transports. So does one of these with a switch that its family lacks, such
as dynamic RoPE, after a warning; `model.family: transformers` asks for that path. Code from a model's
repository runs only with `model.trust_remote_code: true`. A family [can be added](extending.md) from outside.

## What goes in comes out

- Each tensor of a pretrained model is used, carried through, or refused by name. So is each config key
  that transformers obeys.
- An export has the tensor names and shapes of its source. What text does not train, such as a vision
  tower or `mtp.*`, comes out as it went in. It loads in transformers 4.57, if its source did.
- [Quantised files](small-hardware.md#models-that-are-published-quantised) are read exactly, rank by rank. The export is not
  quantised.
- `max_position_embeddings` follows a longer `seq_length` where that changes no result. Otherwise the
  run warns.

## Splitting them

- A recurrence is cut in groups: a delta net's key heads, or Mamba's `n_groups`. That is the most ranks
  that `tp` can take, and the most that get work from it under the `cp` plugins.
- Convolutions and recurrences start afresh at each packed document.
- No pipeline cut can come between Gemma 4's layers that share keys and values.
- LongRoPE chooses its frequencies by the length of each document.
"""
SHOWN = ("tp", "cp-ulysses", "cp-ring", "ep", "pp", "fsdp2", "ddp", "lora", "recompute", "compile")


def support(family: str, plugin: str, folder: Path) -> str:
    plugins = {"ep": ["ep", "ddp"]}.get(plugin, [plugin])
    config = tiny_config(folder, plugins, family)
    try:
        dry_run(config, resolve_model(config.model), 2 if plugin in SHOWN[:7] else 1)
    except LightronError as error:
        return "-" if "has no experts" in str(error) else "no"
    return "yes"


def families() -> str:
    rows = [["`model_type`", *(f"`{name}`" for name in SHOWN), ""], ["---"] * (len(SHOWN) + 2)]
    with tempfile.TemporaryDirectory() as folder:
        for name, family in KINDS["family"].bundled().items():
            if issubclass(family, LastResort):
                continue
            rows.append(
                [
                    f"`{name}`",
                    *(support(name, each, Path(folder)) for each in SHOWN),
                    family.__doc__,
                ]
            )
    return FAMILIES.format(table="\n".join(f"| {' | '.join(row)} |" for row in rows))


FILES = {
    "api.md": api_reference,
    "families.md": families,
    "configuration.md": reference,
    "config.schema.json": json_schema,
}

if __name__ == "__main__":
    for file, content in FILES.items():
        Path(__file__).with_name(file).write_text(content())
