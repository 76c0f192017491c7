"""What the author of any component needs. Importing it does not import torch."""

from lightron_core.config.options import Options, validate
from lightron_core.config.yaml_reader import read_yaml, read_yaml_file
from lightron_core.console import Console, fact_in_words
from lightron_core.engine.component import Component
from lightron_core.engine.dispatch import event
from lightron_core.engine.registry import Registry, import_object
from lightron_core.errors import (
    LightronError,
    counted,
    error_at,
    first_line,
    nearest_path,
    printable,
    size_in_words,
    suggest,
)
from lightron_core.loading.configs import ConfigFormat
from lightron_core.remote import RemotePath, as_path, is_url
from lightron_core.textfile import DECOMPRESSORS, TOO_DEEP, is_too_deep, open_binary, open_text
from lightron_core.version import API_VERSION

__all__ = [
    "API_VERSION",
    "DECOMPRESSORS",
    "TOO_DEEP",
    "Component",
    "ConfigFormat",
    "Console",
    "LightronError",
    "Options",
    "Registry",
    "RemotePath",
    "as_path",
    "counted",
    "error_at",
    "event",
    "fact_in_words",
    "first_line",
    "import_object",
    "is_too_deep",
    "is_url",
    "nearest_path",
    "open_binary",
    "open_text",
    "printable",
    "read_yaml",
    "read_yaml_file",
    "size_in_words",
    "suggest",
    "validate",
]
