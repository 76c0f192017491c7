"""What is checked once at start-up, since finding out later would cost a run."""

import inspect
import math
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch

from lightron_core.config import Config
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
    def checksum(files: list[Path]) -> str:
        return f"{zlib.crc32(b''.join(file.read_bytes() for file in sorted(files))):08x}"

    versions: dict[str, object] = {
        "torch": torch.__version__.partition("+")[0],
        "lightron": f"{__version__} ({checksum(list(_CORE.rglob('*.py')))})",
    }
    for plugin in stack.plugins:
        file = Path(inspect.getfile(type(plugin)))
        versions[plugin.name] = checksum(
            list(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
        )
    return versions


def check_room(config: Config, trainers: Sequence[Trainer[Model]]) -> None:
    if is_url(config.output_dir):
        return
    needed = 0
    for trainer in trainers:
        for entry in trainer.ctx.ledger:
            state = trainer.optimizer.dtypes(entry).values() if entry.trainable else ()
            itemsizes = (dtype.itemsize for dtype in (entry.parameter.dtype, *state))
            needed += math.prod(entry.shape) * sum(itemsizes)
    free = shutil.disk_usage(config.output_dir).free
    if config.checkpoint.enabled and needed > free:
        raise LightronError(
            f"output_dir: a checkpoint takes {needed / 2**20:,.1f} MiB, but the disk of "
            f"{config.output_dir} has {free / 2**20:,.1f} MiB free."
        )
