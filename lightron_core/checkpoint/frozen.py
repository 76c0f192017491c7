"""The tensors that no step changes. A run writes them once, and its checkpoints share the files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lightron_core.checkpoint.copies import checksum, digest
from lightron_core.checkpoint.folder import FROZEN, Checkpoint
from lightron_core.checkpoint.state import HeldTensor
from lightron_core.checkpoint.storage import Piece
from lightron_core.errors import LightronError


@dataclass(frozen=True)
class FrozenPart:
    checkpoint: Checkpoint
    """The newest that has them."""
    checksums: dict[Piece, int]
    """Of this rank's tensors as they were then, since a plugin may change a frozen one."""

    def files(self) -> dict[str, Path]:
        names = self.checkpoint.manifest["files"]
        return {name: self.checkpoint.file(name) for name in names if name.startswith(FROZEN)}

    def is_still_there(self) -> bool:
        try:
            listed = self.checkpoint.manifest["files"]
            return all(f.stat().st_size == listed[n]["bytes"] for n, f in self.files().items())
        except (OSError, LightronError):
            return False


def frozen_checksums(held: Iterable[HeldTensor]) -> dict[Piece, int]:
    return {each.piece: checksum(digest(each.tensor).cpu()) for each in held if each.is_frozen}
