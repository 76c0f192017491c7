"""A job's hold on `output_dir`, and the copies of a run's small files in an object store."""

import operator
import secrets
from pathlib import Path

import tenacity
from filelock import FileLock, Timeout

from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.checkpoint.locations import local_folder
from lightron_core.errors import LightronError
from lightron_core.remote import is_url
from lightron_core.run.world import World

_RECORDS = ("metrics.jsonl", "metrics.discarded.jsonl", "resolved.yaml", "wandb-id")


class RunFolder:
    """All ranks make one. The first locks the folder; the kernel frees that when its process ends.

    An object store has no locks. There the newest job leaves its token, and a job that finds
    another's stops before it writes.
    """

    def __init__(self, world: World, output_dir: Path, has_checkpoints: bool) -> None:
        self._folder = output_dir
        self.local = local_folder(output_dir)
        self._is_remote, self._lock = is_url(self._folder), FileLock(self.local / ".lock")
        self._token = world.gather(secrets.token_hex(8).encode())[0]
        self._probe = self._folder / (".owner" if self._is_remote else ".probe")
        self._uploaded = self._task_files()  # an earlier job's are either uploaded or outdated
        if world.rank == 0:
            with world.watchdog.long_task():
                self._claim(has_checkpoints)
        world.gather(None)
        blind = world.gather(has_checkpoints and not self._sees_token())
        if world.rank == 0 and not self._is_remote:
            self._probe.unlink()
        if any(blind):
            raise LightronError(
                f"output_dir: rank {blind.index(True)} does not see what rank 0 writes in "
                f"{self._folder}. Checkpoints need a file system that all machines share, or an "
                "object store such as s3://bucket/run."
            )

    def release(self) -> None:
        self._lock.release()

    def records(self) -> dict[str, bytes]:
        """On the first rank: the files that an object store must be given, as they are now."""
        files = [*(self.local / name for name in _RECORDS), *self.local.glob("*.svg")]
        return {
            file.name: file.read_bytes() for file in files if self._is_remote and file.is_file()
        }

    def upload(self, records: dict[str, bytes]) -> None:
        """On the first rank, before anything else is written: it also checks the token."""
        if self._is_remote and self._probe.read_bytes() != self._token:
            raise LightronError(f"another job has taken over {self._folder}")
        for name, content in records.items():
            (self._folder / name).write_bytes(content)
        for file, written in self._task_files().items() - self._uploaded.items():
            (self._folder / file.parent.name / file.name).write_bytes(file.read_bytes())
            self._uploaded[file] = written

    def _task_files(self) -> dict[Path, int]:
        """Those for an object store, with when each was written."""
        files = self.local.glob("*/[!.]*.jsonl") if self._is_remote else ()
        return {file: file.stat().st_mtime_ns for file in files}

    def _claim(self, has_checkpoints: bool) -> None:
        try:
            self.local.mkdir(parents=True, exist_ok=True)
            if has_checkpoints:
                CheckpointFolder(self._folder).path.mkdir(exist_ok=True)
            self._lock.acquire(timeout=3)  # a rank of the last attempt may be just leaving
            self._probe.write_bytes(self._token)
            if self._is_remote:
                for name in _RECORDS:
                    (self.local / name).unlink(missing_ok=True)
                    if (self._folder / name).exists():
                        (self.local / name).write_bytes((self._folder / name).read_bytes())
        except Timeout:
            raise LightronError(
                f"output_dir: another job is running in {self._folder}. Stop it, or choose another "
                "folder."
            ) from None
        except OSError as error:
            path = self._folder if self._is_remote else error.filename or self._folder
            raise LightronError(
                f"output_dir: {path} cannot be written: {error.strerror}."
            ) from None

    def _sees_token(self) -> bool:
        look_again = tenacity.Retrying(  # a network file system may take a moment
            retry=tenacity.retry_if_result(operator.not_),
            wait=tenacity.wait_fixed(0.1),
            stop=tenacity.stop_after_attempt(50),
            retry_error_callback=lambda _: False,
        )
        return look_again(
            lambda: _is_listed(self._probe) and self._probe.read_bytes() == self._token
        )


def _is_listed(path: Path) -> bool:
    """Listing the folder makes NFS forget that the file was not there."""
    return path.exists() if is_url(path) else path.parent.is_dir() and path in path.parent.iterdir()
