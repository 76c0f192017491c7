"""`lightron export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from lightron_core.api import Console, as_path
from lightron_core.api.commands import Command

Trust = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE:CLASS", help="Let this plugin of the run edit the weights."),
]


class ExportRun(Command):
    """Write the newest checkpoint as a transformers folder."""

    def run(
        self,
        run_dir: Annotated[str, typer.Argument(help="A run's folder, or one checkpoint.")],
        out_dir: Annotated[str, typer.Argument(help="A new or empty folder.")],
        dtype: Annotated[
            str, typer.Option(help="float32, bfloat16, float16 or float64.")
        ] = "float32",
        adapter: Annotated[
            bool, typer.Option("--adapter", help="Only the adapters, for peft.")
        ] = False,
        trust: Trust = None,
    ) -> None:
        Console().say("\n".join(self.export(run_dir, out_dir, dtype, adapter, trust or ())))

    @staticmethod
    def export(
        run_dir: str | Path, out_dir: str | Path, dtype: str, adapter: bool, trust: Sequence[str]
    ) -> list[str]:
        """What was written, and then any warnings."""
        from lightron_plugins.commands.export.exporting import export_run

        return export_run(as_path(run_dir), as_path(out_dir), dtype, adapter, trust)
