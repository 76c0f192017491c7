"""Where a run's checkpoints can lie: a disk or an object store, and how each publishes one."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightron_core.cache import cache_root, digest
from lightron_core.remote import is_url

MANIFEST = "lightron.json"
_UNFINISHED = ".unfinished-"
_STEP = re.compile(r"step-\d+")


def local_folder(output_dir: Path) -> Path:
    """Where this machine writes a run's files: `output_dir` itself, unless that is a URL."""
    return cache_root() / "runs" / digest(str(output_dir)) if is_url(output_dir) else output_dir


def write_durably(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    """A checkpoint's files never change, so several can share them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
    sync(target)


def is_there(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST).exists() if is_url(checkpoint) else os.path.lexists(checkpoint)


class Disk:
    """A checkpoint is written under another name, and renamed once it is whole."""

    def __init__(self, output_dir: Path) -> None:
        self._path = output_dir / "checkpoints"

    def steps(self) -> list[Path]:
        return [each for each in self._path.glob("step-*") if _STEP.fullmatch(each.name)]

    def has_damaged(self) -> bool:
        return any(self._path.glob("damaged-*"))

    def workplace(self, step: int) -> Path:
        return self._path / f"{_UNFINISHED}step-{step}"

    def hand_in(self, step: int, names: list[str]) -> None:
        """These files of the workplace are finished."""

    def hand_in_frozen(self, step: int, names: list[str], shared: str) -> None:
        """As `hand_in`, for files that later checkpoints will share."""

    def share_frozen(self, step: int, files: dict[str, Path], shared: str) -> None:
        """Give the checkpoint these files of an earlier one, by their names."""
        for name, file in files.items():
            link_or_copy(file, self.workplace(step) / name)

    def publish(self, step: int) -> None:
        folder = self.workplace(step)
        for each in (*filter(Path.is_dir, folder.iterdir()), folder):
            sync(each)
        folder.rename(self._path / f"step-{step}")
        sync(self._path)

    def move(self, checkpoint: Path, target: Path) -> None:
        checkpoint.rename(target)

    def withdraw(self, checkpoint: Path) -> None:
        """Make it unfinished again, in one step."""
        checkpoint.rename(self._path / f"{_UNFINISHED}{checkpoint.name}")

    def clear_unfinished(self) -> None:
        for folder in self._path.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(folder, ignore_errors=True)


class ObjectStore:
    """Each rank writes its files on its own machine and uploads them. The manifest comes last."""

    def __init__(self, output_dir: Path) -> None:
        self._path: Any = output_dir / "checkpoints"
        self._local = Disk(local_folder(output_dir))

    def steps(self) -> list[Path]:
        folders = (manifest.parent for manifest in self._path.glob(f"step-*/{MANIFEST}"))
        return [each for each in folders if _STEP.fullmatch(each.name)]

    def has_damaged(self) -> bool:
        return any(self._path.glob(f"damaged-*/{MANIFEST}"))

    def workplace(self, step: int) -> Path:
        return self._local.workplace(step)

    def hand_in(self, step: int, names: list[str]) -> None:
        for name in names:
            file = self.workplace(step) / name
            (self._path / f"step-{step}" / name).upload(file)
            file.unlink()

    def hand_in_frozen(self, step: int, names: list[str], shared: str) -> None:
        for name in names:
            file = self.workplace(step) / name
            (self._path / shared / file.name).upload(file)
            file.unlink()

    def share_frozen(self, step: int, files: dict[str, Path], shared: str) -> None:
        """They are in the shared folder already, unless the earlier checkpoint came from a disk."""
        for file in files.values():
            if (target := self._path / shared / file.name) != file:
                target.copy_from(file)

    def publish(self, step: int) -> None:
        self.hand_in(step, [MANIFEST])
        shutil.rmtree(self.workplace(step), ignore_errors=True)

    def move(self, checkpoint: Any, target: Any) -> None:
        files = sorted(checkpoint.rglob("*"), key=lambda file: file.name == MANIFEST)
        for file in files:
            (target / str(file.relative_to(checkpoint))).copy_from(file)
        for file in reversed(files):
            file.unlink()

    def withdraw(self, checkpoint: Path) -> None:
        (checkpoint / MANIFEST).unlink()

    def clear_unfinished(self) -> None:
        self._local.clear_unfinished()
        with suppress(OSError):  # what stays is no checkpoint, and goes the next time
            files = {file: file.relative_to(self._path).parts for file in self._path.rglob("*")}
            whole = {parts[0] for parts in files.values() if parts[1:] == (MANIFEST,)}
            for file, (folder, *_) in files.items():
                if _STEP.fullmatch(folder) and folder not in whole:
                    file.unlink()
