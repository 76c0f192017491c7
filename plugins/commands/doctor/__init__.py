"""`lightron doctor`."""

from typing import Annotated, Any

import typer

from lightron_core import Config
from lightron_core.api import LightronError
from lightron_core.api.commands import Command, Overrides, Ranks, warm_up


class Doctor(Command):
    """Show versions, devices, kernels and bandwidths. It exits with 1 if a kernel fails."""

    def run(
        self,
        path: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="For axes.")] = None,
        overrides: Overrides = None,
        ranks: Ranks = None,
    ) -> int:
        warm_up()
        from lightron_core.api.tools import default_ranks, run_ranks
        from lightron_plugins.commands.doctor.examination import examine, stand_in_config

        if ranks and not path:
            raise LightronError("--ranks: give a config too, whose axes are then measured.")
        config = self.load_config(path, overrides) if path else stand_in_config()
        return int(max(run_ranks(examine, ranks or default_ranks(config), config)))

    @staticmethod
    def examine(world: Any, config: Config) -> int:
        """On each of the ranks that torchrun has started."""
        from lightron_plugins.commands.doctor.examination import examine

        return examine(world, config)
