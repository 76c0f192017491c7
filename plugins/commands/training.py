"""`lightron train`, `eval` and `branch`."""

import shlex
from typing import Annotated

import typer

from lightron_core.api import as_path, printable
from lightron_core.api.commands import (
    AsJson,
    Command,
    ConfigPath,
    Overrides,
    Ranks,
    protect_streams,
    warm_up,
)


class Train(Command):
    """Train, or resume from the newest checkpoint."""

    def run(self, path: ConfigPath, overrides: Overrides = None, ranks: Ranks = None) -> int:
        protect_streams()
        config = self.load_config(path, overrides)
        warm_up()
        from lightron_core.api.tools import run_training

        return run_training(config, ranks)


class Evaluate(Command):
    """Measure loss and perplexity. It takes the newest checkpoint, or else the first weights."""

    def run(
        self,
        path: ConfigPath,
        overrides: Overrides = None,
        ranks: Ranks = None,
        as_json: AsJson = False,
    ) -> None:
        config = self.load_config(path, overrides, as_json)
        warm_up()
        from lightron_core import evaluate
        from lightron_core.api.tools import as_line, evaluation_line

        line = evaluate(config, ranks)
        print(as_line(line).strip() if as_json else printable(evaluation_line(line)))


class Branch(Command):
    """Make a run that goes on from a checkpoint, with its optimizer and position in the data."""

    def run(
        self,
        checkpoint: Annotated[str, typer.Argument(help="A checkpoint, or a run for its newest.")],
        new_dir: Annotated[str, typer.Argument(help="A new or empty folder.")],
        overrides: Overrides = None,
    ) -> None:
        from lightron_core.api.tools import branch

        folder = as_path(new_dir)
        step = branch(as_path(checkpoint), folder, overrides or ())
        config = shlex.quote(str(folder / "config.yaml"))
        print(printable(f"{folder} goes on after step {step}. Next:\n  lightron train {config}"))
