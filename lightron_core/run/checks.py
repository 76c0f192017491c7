"""What is checked once at start-up, since finding out later would cost a run."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from lightron_core.engine.registry import code_checksum, fingerprint
from lightron_core.engine.stack import Stack
from lightron_core.engine.trainer import Trainer
from lightron_core.errors import LightronError
from lightron_core.model.base import Model
from lightron_core.remote import is_url
from lightron_core.run.identity import differences
from lightron_core.run.world import World
from lightron_core.version import __version__

_CORE = Path(__file__).parents[1]


def check_ranks_agree(world: World, what: str, values: dict[str, object] | None) -> None:
    """All ranks that give `values` must give the first rank's."""
    everyone = world.gather(values)
    for rank, theirs in enumerate(everyone):
        if theirs and (found := list(differences(everyone[0], theirs))):
            lines = [
                f"  {key}: {a!r:.80} on rank 0, {b!r:.80} on rank {rank}" for key, a, b in found
            ]
            raise LightronError(
                "\n".join([f"the ranks were started with different {what}:", *lines])
            )


def code_versions(stack: Stack) -> dict[str, object]:
    return {
        "torch": torch.__version__.partition("+")[0],
        "lightron": f"{__version__} ({code_checksum(list(_CORE.rglob('*.py')))})",
        **{plugin.name: fingerprint(plugin)[-1] for plugin in stack.plugins},
    }


def check_room(output_dir: Path, trainers: Sequence[Trainer[Model]]) -> None:
    if is_url(output_dir):
        return
    needed = 0
    for trainer in trainers:
        for entry in trainer.ctx.ledger:
            state = trainer.optimizer.dtypes(entry).values() if entry.trainable else ()
            itemsizes = (dtype.itemsize for dtype in (entry.parameter.dtype, *state))
            needed += math.prod(entry.stored_shape) * sum(itemsizes)
    free = shutil.disk_usage(output_dir).free
    if needed > free:
        raise LightronError(
            f"output_dir: a checkpoint takes {needed / 2**20:,.1f} MiB, but the disk of "
            f"{output_dir} has {free / 2**20:,.1f} MiB free."
        )
