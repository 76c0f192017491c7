"""`lightron prepare`."""

from typing import Annotated

import typer

from lightron_core.api.commands import Command, ConfigPath, Overrides


class Prepare(Command):
    """Tokenise the data, and show what will be learned."""

    def run(
        self,
        path: ConfigPath,
        overrides: Overrides = None,
        rows: Annotated[int, typer.Option(min=0, help="Rows to show.")] = 3,
    ) -> None:
        config = self.load_config(path, overrides)
        from lightron_plugins.commands.prepare.preview import prepare_and_show

        prepare_and_show(config, rows)
