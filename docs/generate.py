"""Writes configuration.md and config.schema.json from the schema. `make docs` runs it."""

import json
from pathlib import Path
from typing import Any

from lightron_core.cli.listing import REGISTRIES
from lightron_core.config import schema
from lightron_core.config.options import Options
from lightron_core.config.yaml_reader import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES
from lightron_core.plan.machines import Machine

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

ORIGINAL = """\
## Configs of the original Lightron

A file with a `distributed` section is translated, and the run prints the YAML that it became. Its
`output_dir` is `runs/` plus the file's name; overrides on the command line use today's keys.

| there | here |
| --- | --- |
| `tp_size`, `cp_size`, `ep_size`, `pp_size`, `dp_size`, or `TP_SIZE` and so on in the environment | `tp`, `cp-ulysses`, `ep`, `pp`, `fsdp2` |
| `engine`: `1f1b` or `afab` | `pp`'s `schedule`: `1f1b` or `gpipe` |
| `model.name` | a random `llama` with that model's sizes and tokenizer |
| `moe_num_experts` above 1, `moe_topk`, `moe_layer_freq` | `qwen3_moe`, which mixes dense and sparse layers; it adds q/k norms |
| `gradient_accumulation_steps` | `global_batch_size`: that, times `micro_batch_size`, times `dp_size` |
| `learning_rate` | the same, with `lr_schedule: constant` |
| `training.max_samples` | `dataset.max_samples` |
"""

SECTIONS = {
    "Top level": schema.Config,
    "`model`": schema.ModelOptions,
    "`dataset`": schema.DatasetOptions,
    "`eval`": schema.EvalOptions,
    "`training`": schema.TrainingOptions,
    "`checkpoint`": schema.CheckpointOptions,
    "`logging`": schema.LoggingOptions,
    "`logging.wandb`": schema.WandbOptions,
}


KINDS = {"plugin": "Plugins", "objective": "Objectives", "optimizer": "Optimizers"}


def table(options: type[Options]) -> str:
    rows = ["| key | default | meaning |", "| --- | --- | --- |"]
    for key, field in options.model_fields.items():
        if field.description:
            default = (
                "required" if field.is_required() else f"`{json.dumps(field.default, default=str)}`"
            )
            choices = options.model_json_schema()["properties"][key].get("enum", [])
            listed = f" One of {', '.join(f'`{each}`' for each in choices)}." * bool(choices)
            rows.append(f"| `{key}` | {default} | {field.description}{listed} |")
    return "\n".join(rows) + "\n" if rows[2:] else "It has no options.\n"


def reference() -> str:
    parts = [INTRODUCTION, *(f"## {title}\n\n{table(each)}" for title, each in SECTIONS.items())]
    for kind, title in KINDS.items():
        parts.append(f"## {title}\n")
        for name, each in REGISTRIES[kind].bundled().items():
            parts.append(f"### `{name}`\n\n{each.__doc__}\n\n{table(each.options_model)}")
    parts.append(f"## A machine for `lightron plan`\n\n{Machine.__doc__}\n\n{table(Machine)}")
    return "\n".join([*parts, ORIGINAL])


def choice_schema(kind: str) -> dict[str, Any]:
    options = {
        name: {"anyOf": [each.options_model.model_json_schema(), {"type": "null"}]}
        for name, each in REGISTRIES[kind].bundled().items()
    }
    item = {"type": "object", "minProperties": 1, "maxProperties": 1, "properties": options}
    return {"anyOf": [{"type": "string", "examples": [*options]}, item]}


def json_schema() -> str:
    whole = schema.Config.model_json_schema()
    whole["$defs"]["PluginChoice"] = choice_schema("plugin")
    whole["$defs"]["ModelOptions"]["properties"]["family"]["anyOf"][0] = choice_schema("family")
    for kind in ("objective", "optimizer"):
        del whole["properties"][kind]["$ref"]
        whole["properties"][kind] |= choice_schema(kind)
    whole["$defs"]["LoggingOptions"]["properties"]["wandb"]["anyOf"].append({"type": "boolean"})
    return json.dumps(whole, indent=1) + "\n"


FILES = {"configuration.md": reference, "config.schema.json": json_schema}

if __name__ == "__main__":
    for file, content in FILES.items():
        Path(__file__).with_name(file).write_text(content())
