"""What is checked once at start-up, since finding out later would cost a run."""

import inspect
import secrets
import shutil
import time
import zlib
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.config import Config
from lightron_core.engine.ledger import Ledger
from lightron_core.engine.stack import Stack
from lightron_core.errors import LightronError
from lightron_core.run.resuming import differences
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


def claim_output_dir(world: World, config: Config) -> FileLock | None:
    """The first rank locks the folder. The kernel frees the lock when its process ends."""
    folder, token, lock = config.output_dir, secrets.token_hex(8), None
    probe = folder / ".probe"
    if world.rank == 0:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if config.checkpoint.enabled:
                CheckpointFolder(folder).path.mkdir(exist_ok=True)
            lock = FileLock(folder / ".lock")
            lock.acquire(timeout=3)  # a rank of the last attempt may be just leaving
            probe.write_text(token)
        except Timeout:
            raise LightronError(
                f"output_dir: another job is running in {folder}. Stop it, or choose another "
                "folder."
            ) from None
        except OSError as error:
            raise LightronError(
                f"output_dir: {error.filename or folder} cannot be written: {error.strerror}."
            ) from None
    token = world.gather(token)[0]
    blind = world.gather(config.checkpoint.enabled and not _comes_to_hold(probe, token))
    if world.rank == 0:
        probe.unlink()
    if any(blind):
        raise LightronError(
            f"output_dir: rank {blind.index(True)} does not see what rank 0 writes in {folder}. "
            "Checkpoints need it on a file system that all machines share."
        )
    return lock


def _comes_to_hold(path: Path, text: str) -> bool:
    for _ in range(50):  # a network file system may take a moment
        # Listing the folder makes NFS forget that the file was not there.
        if path.parent.is_dir() and path in path.parent.iterdir() and path.read_text() == text:
            return True
        time.sleep(0.1)
    return False


def check_room(config: Config, ledger: Ledger) -> None:
    sizes = (
        torch.Size(entry.shape).numel()
        * entry.parameter.element_size()
        * (3 if entry.trainable else 1)
        for entry in ledger
    )
    needed, free = sum(sizes), shutil.disk_usage(config.output_dir).free
    if config.checkpoint.enabled and needed > free:
        raise LightronError(
            f"output_dir: a checkpoint takes {needed / 2**20:,.1f} MiB, but the disk of "
            f"{config.output_dir} has {free / 2**20:,.1f} MiB free."
        )
