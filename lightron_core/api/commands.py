"""For the author of a command. Importing it does not import torch, so `--help` is quick."""

from lightron_core.cli.command import AsJson, Command, ConfigPath, Overrides, Ranks
from lightron_core.run.launch import warm_up
from lightron_core.streams import protect_streams

__all__ = ["AsJson", "Command", "ConfigPath", "Overrides", "Ranks", "protect_streams", "warm_up"]
