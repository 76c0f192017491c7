"""Loads a config file. One in the original format needs its model's sizes to be translated."""

from collections.abc import Sequence
from pathlib import Path

from lightron_core.config import Config
from lightron_core.config.loading import read_config_file, to_config
from lightron_core.config.yaml_reader import Document
from lightron_core.loading.original import is_original, translate


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A config from a YAML or JSON file, with `key.path=value` changes."""
    document = read_config_file(path)
    if is_original(document.value):
        document = Document(translate(document.value, Path(path)))
    return to_config(document, str(path), overrides)
