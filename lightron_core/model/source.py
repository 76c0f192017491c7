"""The `model` section resolved: transformers' config, and where weights and tokenizer are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightron_core.config.schema import ModelOptions
from lightron_core.data.tokenizer import Tokenizer, find_tokenizer
from lightron_core.errors import LightronError
from lightron_core.model.hub import Hub, small_files
from lightron_core.model.settings import make_config
from lightron_core.textfile import read_json


@dataclass
class ModelSource:
    options: ModelOptions
    config: Any
    folder: Path | None
    tokenizer: Tokenizer | None
    hub: Hub

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)


def resolve_model(options: ModelOptions, hub: Hub | None = None) -> ModelSource:
    """Reads no weights."""
    trusted, hub, folder = options.trust_remote_code, hub or Hub(), None
    if options.name:
        if options.revision and Path(options.name).expanduser().is_dir():
            raise LightronError(f"model.revision: {options.name} is a folder, not a hub model.")
        folder = hub.fetch(options.name, small_files(trusted), "model.name", options.revision)
    if folder and not (folder / "config.json").is_file():
        raise LightronError(f"model.name: {folder} has no config.json and no checkpoint.")
    tokenizer = find_tokenizer(options, folder, hub)
    values = read_json(folder / "config.json") if folder else {}
    overrides = dict(options.config)
    if tokenizer and not folder and "vocab_size" not in overrides:
        overrides["vocab_size"] = tokenizer.size
    config = make_config(values, overrides, folder, trusted)
    return ModelSource(options, config, folder, tokenizer, hub)


def read_model_config(name: str) -> Any:
    return resolve_model(ModelOptions(name=name)).config
