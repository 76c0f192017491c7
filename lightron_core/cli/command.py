"""What a command is, and the arguments that many have."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated

import typer

from lightron_core.config.schema import Config
from lightron_core.engine.component import Component
from lightron_core.engine.registry import Registry
from lightron_core.loading.configs import load_config

ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML or JSON file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key.path=value]...", help="Changes to the config; values are YAML."),
]
Ranks = Annotated[
    int | None, typer.Option(min=1, help="Processes to start here; by default as the sizes ask.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Command(Component):
    """The base of every command. Its docstring is its help.

    `lightron --help` loads all commands, so import torch and the like only within `run`.
    """

    run: Callable[..., int | None]
    """A method whose parameters are arguments, annotated as for typer. It returns a status."""

    def load_config(self, path: str, overrides: list[str] | None, as_json: bool = False) -> Config:
        """With `as_json`, standard output is left to the result."""
        with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a translation is shown
            return load_config(path, overrides or [])


COMMANDS = Registry("lightron.commands", Command, "command")
