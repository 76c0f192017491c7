"""`lightron compare`. It stands here, since it draws as the reporter `curve` does."""

from pathlib import Path
from typing import Annotated

import typer

from lightron_core.api.commands import Command


class Compare(Command):
    """Show how runs' configs differ, and draw their losses together."""

    def run(
        self,
        runs: Annotated[list[str], typer.Argument(help="The runs' folders.")],
        out: Annotated[Path, typer.Option(help="Where to draw the curves.")] = Path("compare.svg"),
    ) -> None:
        from lightron_plugins.reporters.comparing import compare

        compare(runs, out)
