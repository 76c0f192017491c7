"""Loads a config file, which may be in another program's format."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lightron_core.config.loading import read_config_file, to_config
from lightron_core.config.schema import Config
from lightron_core.config.yaml_reader import Document
from lightron_core.engine.component import Component
from lightron_core.engine.registry import Registry
from lightron_core.errors import LightronError


class ConfigFormat(Component):
    """The base of every plugin that translates another program's configs."""

    def recognises(self, values: dict[str, Any]) -> bool:
        """It is asked only about a file that has a top-level key which Lightron's lack."""
        raise NotImplementedError

    def translate(self, values: dict[str, Any], path: Path) -> dict[str, Any]:
        """The same run in Lightron's keys. Refuse a key that has no translation."""
        raise NotImplementedError


FORMATS = Registry("lightron.formats", ConfigFormat, "format")


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A config from a YAML or JSON file, with `key.path=value` changes."""
    document = read_config_file(path)
    if foreign := _format_of(document.value, str(path)):
        document = Document(foreign.translate(document.value, Path(path)))
        if os.environ.get("RANK", "0") == "0":
            print(f"# {json.dumps(str(path))} is in the {foreign.name} format. It became:")
            print(yaml.safe_dump(document.value, sort_keys=False), flush=True)
    return to_config(document, str(path), overrides)


def _format_of(values: dict[str, Any], path: str) -> ConfigFormat | None:
    if set(values) <= set(Config.model_fields):
        return None
    claiming = [each for each in FORMATS.working() if each.recognises(values)]
    if len(claiming) > 1:
        first, second = (each.name for each in claiming[:2])
        raise LightronError(f"{path}: the formats {first} and {second} both claim it.")
    return next(iter(claiming), None)
