"""Text files as people save them: compressed or not, UTF-8, -16 or -32, any line ending."""

import bz2
import codecs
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

from lightron_core.errors import LightronError, ReadError, first_line
from lightron_core.remote import is_url

MAX_NESTING = 64
_MAX_JSON = 64 << 20


def _open_zstandard(source: Any) -> Any:
    import pyarrow

    return pyarrow.input_stream(source, compression="zstd")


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
    ".zst": _open_zstandard,
    ".zip": _open_zip,
}
# UTF-32's marks begin like UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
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
        encoding = encoding or _detect_encoding(path)
        with io.TextIOWrapper(open_binary(path), encoding=encoding) as stream:
            yield stream
    except UnicodeError:
        raise LightronError(
            f"{path}:{_first_undecodable_line(path, encoding)}: this is not "
            f"{str(encoding).removesuffix('-sig').upper()} text. Save the file as UTF-8."
        ) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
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


def _detect_encoding(path: Path) -> str:
    with open_binary(path) as stream:
        start = stream.read(512)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark shows itself by a zero in every other byte.
    if start[1::2].count(0) > len(start) / 4:
        return "utf-16-le"
    if start[0::2].count(0) > len(start) / 4:
        return "utf-16-be"
    return "utf-8-sig"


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
