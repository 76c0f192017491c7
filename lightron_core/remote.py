"""Files at URLs such as s3://bucket/key, through fsspec, with the part of Path's interface in use.

Every request is retried while the store may only be away, and a failure becomes an OSError. An
object appears whole or not at all, and a folder exists if something is in it.

universal-pathlib's paths retry nothing, raise each client's own errors, and ask again for each size
that a listing has given.
"""

from __future__ import annotations

import errno
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar, cast

import tenacity

from lightron_core.errors import LightronError, first_line

T = TypeVar("T")
_URL = re.compile(r"[a-z][a-z0-9+]+://")
_READ_AHEAD = 1 << 20
_FINAL_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def is_url(name: object) -> bool:
    return bool(_URL.match(str(name)))


def as_path(name: str | Path) -> Path:
    """A local path or, for a URL, a RemotePath that stands in for one."""
    if is_url(name):
        return cast(Path, RemotePath(str(name).rstrip("/")))
    return Path(name).expanduser()


def retried(action: Callable[[], T], may_pass: Callable[[Exception], bool]) -> T:
    """`action()`, tried again after longer and longer pauses.

    It gives up $LIGHTRON_RETRY_SECONDS after the first failure, however long that attempt took.
    """
    text = os.environ.get("LIGHTRON_RETRY_SECONDS", "120")
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise LightronError(f"LIGHTRON_RETRY_SECONDS: found {text!r}, expected a number.")
    failed_at: list[float] = []

    def is_too_late(state: tenacity.RetryCallState) -> bool:
        failed_at.append(time.monotonic())
        return failed_at[-1] + state.upcoming_sleep > failed_at[0] + float(text)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and may_pass(e)),
        wait=tenacity.wait_exponential(0.1, max=10),
        stop=is_too_late,
        reraise=True,
    )(action)


def _may_pass(error: Exception) -> bool:
    return not isinstance(error, _FINAL_ERRORS) and "Credentials" not in type(error).__name__


class Stat(NamedTuple):
    st_size: int
    version: str
    """What changes when the object is replaced."""


def _stat_of(info: dict[str, Any]) -> Stat:
    marks = (info.get(key) for key in ("ETag", "etag", "blob_id", "mtime", "created"))
    return Stat(int(info["size"] or 0), str(next(filter(None, marks), "")))


@dataclass(frozen=True, order=True)
class RemotePath:
    url: str
    _listed: Stat | None = field(default=None, compare=False, repr=False)
    """Known from the listing that found it, which saves a request."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(f"{self.url}/{name}")

    def __getattr__(self, name: str) -> Any:
        if name not in ("name", "stem", "suffix", "suffixes"):
            raise AttributeError(f"{name!r} is not available for a path at a URL")
        return getattr(PurePosixPath(self.url), name)

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.url.rpartition("/")[0])

    def relative_to(self, folder: RemotePath) -> PurePosixPath:
        return PurePosixPath(self.url).relative_to(folder.url)

    def is_absolute(self) -> bool:
        return True

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def stat(self) -> Stat:
        return self._listed or _stat_of(self._ask("info"))

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        """The files under this folder that match. Its own name is no pattern, brackets and all."""
        wanted = pattern.split("/")
        for file in self._files(depth=1 if len(wanted) == 1 else None):
            parts = file.url.removeprefix(f"{self.url}/").split("/")
            if len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted)):
                yield file

    def rglob(self, pattern: str) -> Iterator[RemotePath]:
        return (file for file in self._files(depth=None) if fnmatchcase(file.name, pattern))

    def _files(self, depth: int | None) -> list[RemotePath]:
        try:
            found = self._ask("find", maxdepth=depth, detail=True)
        except FileNotFoundError:
            return []
        inside = f"{self._open_store()[1].rstrip('/')}/"
        return [
            RemotePath(f"{self.url}/{name.removeprefix(inside)}", _stat_of(info))
            for name, info in sorted(found.items())
            if info["type"] == "file" and name.startswith(inside)
        ]

    def matches(self) -> Iterator[RemotePath]:
        """The files that match this path as a pattern."""
        try:
            found = self._ask("glob", detail=True)
        except FileNotFoundError:
            return
        scheme = self.url.partition("://")[0]
        own = self._open_store()[1]
        prefix = self.url.removesuffix(own) if self.url.endswith(own) else f"{scheme}:/"
        for name, info in sorted(found.items()):
            if info["type"] == "file":
                yield RemotePath(prefix + name, _stat_of(info))

    def open(self, mode: str = "rb") -> io.BufferedReader:
        if mode != "rb":
            raise OSError(errno.EROFS, "a file at a URL is written whole", self.url)
        return io.BufferedReader(_Ranges(self), _READ_AHEAD)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder comes to exist with its first file."""

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self._ask("cat_file", start=start, end=stop))

    def write_bytes(self, content: bytes) -> None:
        self._ask("pipe_file", content)

    def upload(self, source: Path) -> None:
        store, path = self._open_store()
        self._try(lambda: store.put_file(str(source), path))

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._ask("get_file", str(target))

    def copy_from(self, source: RemotePath) -> None:
        """Within one store, whose server does the work."""
        source._ask("cp_file", self._open_store()[1])

    def unlink(self) -> None:
        try:
            self._ask("rm_file")
        except FileNotFoundError:  # a request that seemed to fail may have removed it
            return

    def _kind(self) -> str | None:
        try:
            return "file" if self._listed else str(self._ask("info")["type"])
        except FileNotFoundError:
            return None
        except OSError as error:
            raise LightronError(f"{self.url}: cannot be read: {error.strerror}.") from None

    def _open_store(self) -> tuple[Any, str]:
        import fsspec

        # Other ranks write too, so no listing may be remembered.
        options = {"auto_mkdir": True} if self.url.startswith("file:") else {}
        try:
            return fsspec.url_to_fs(self.url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            advice = " Run `pip install 'lightron[s3]'`." if self.url.startswith("s3:") else ""
            raise LightronError(f"{self.url}: {first_line(error).rstrip('.')}.{advice}") from None

    def _ask(self, method: str, *arguments: Any, **named: Any) -> Any:
        store, path = self._open_store()
        return self._try(lambda: getattr(store, method)(path, *arguments, **named))

    def _try(self, action: Callable[[], T]) -> T:
        try:
            return retried(action, _may_pass)
        except LightronError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "no such file or bucket", self.url) from None
        except Exception as error:  # each store's client has its own kinds
            raise OSError(errno.EIO, first_line(error), self.url) from None


class _Ranges(io.RawIOBase):
    """Reads by requests for ranges of bytes, so that one which fails can be made again."""

    def __init__(self, path: RemotePath) -> None:
        self._path = path
        self._size = path.stat().st_size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _take(self, most: int) -> bytes:
        stop = min(self._size, self._at + most)
        content = self._path.read_bytes(self._at, stop) if stop > self._at else b""
        self._at += len(content)
        return content
