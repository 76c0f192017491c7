"""Text files as people save them: compressed or not, UTF-8, -16 or -32, any line ending."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet
import pyzstd

from lightron_core.errors import LightronError, ReadError, first_line
from lightron_core.remote import is_url

MAX_NESTING = 64
TOO_DEEP = f"this record is nested deeper than the limit of {MAX_NESTING} levels"
_UNICODE = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"
_MAX_JSON = 64 << 20


_DAMAGE = lzma.LZMAError, zlib.error, zipfile.BadZipFile, pyzstd.ZstdError


def _open_zip(source: Any) -> Any:
    archive = zipfile.ZipFile(source)
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it holds {len(names)} files. Unpack it and name the folder")
    return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyzstd.open,
    ".zip": _open_zip,
}


def open_binary(path: Path) -> Any:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    if not decompress:
        return path.open("rb")
    return decompress(path.open("rb") if is_url(path) else str(path))


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open `path` for reading. A failure, also halfway through, becomes a LightronError."""
    try:
        encoding = encoding or _encoding_of(path)
        with io.TextIOWrapper(open_binary(path), encoding=encoding) as stream:
            yield stream
    except UnicodeError:
        raise LightronError(
            f"{path}:{_first_undecodable_line(path, encoding)}: this is not "
            f"{str(encoding).upper().removesuffix('-SIG')} text. Save the file as UTF-8."
        ) from None
    except (OSError, EOFError, *_DAMAGE) as error:
        cause = getattr(error, "strerror", None) or error
        kind = ReadError if getattr(error, "errno", None) else LightronError
        raise kind(f"{path}: cannot be read: {cause}.") from None


def read_json(path: Path) -> dict[str, Any]:
    with open_text(path) as stream:
        text = stream.read(_MAX_JSON + 1)
    if len(text) > _MAX_JSON:
        raise LightronError(f"{path}: larger than the limit of {_MAX_JSON >> 20} MiB.")
    too_deep = LightronError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise LightronError(f"{path}:{error.lineno}: {error.msg}.") from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise LightronError(f"{path}: {first_line(error)}.") from None
    if is_too_deep(values):
        raise too_deep
    if not isinstance(values, dict):
        raise LightronError(f"{path}: expected keys and values, found {values!r:.60}.")
    return values


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return False
    return True


def _encoding_of(path: Path) -> str:
    with open_binary(path) as stream:
        found = chardet.detect(stream.read(512), include_encodings=_UNICODE, no_match_encoding=None)
    return found["encoding"] or "utf-8"


def _first_undecodable_line(path: Path, encoding: str | None) -> int:
    with io.TextIOWrapper(open_binary(path), encoding=encoding, errors="replace") as stream:
        line = 1
        while block := stream.read(1 << 20):
            before, found, _ = block.partition("\ufffd")
            line += before.count("\n")
            if found:
                return line
    return 1


def as_json(values: dict[str, Any]) -> bytes:
    return (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()
