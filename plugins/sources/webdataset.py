"""WebDataset shards: tar files, in which neighbours whose names begin alike are one record.

0001.jpg 0001.txt               a picture and its caption
0002.0.png 0002.1.png 0002.json pictures, and the record's other columns
"""

import json
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from lightron_core.api import TOO_DEEP, error_at, first_line, open_binary
from lightron_core.api.data import MAX_RECORD, TOO_LONG, Record

_COLUMNS = {
    **dict.fromkeys(["jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif"], "images"),
    "ppm": "images",
    **dict.fromkeys(["mp4", "webm", "mkv", "avi", "mov"], "video"),
    **dict.fromkeys(["wav", "flac", "mp3", "ogg", "opus"], "audio"),
}
_NAMING_KEYS = "image", "images", "path", "url"


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """tarfile takes a header that is damaged or cut short for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is truncated or damaged ({error})") from None


def read_shard(path: Path) -> Iterator[Record]:
    place = str(path)
    try:
        with (
            open_binary(path) as stream,
            tarfile.open(fileobj=stream, mode="r|", tarinfo=_Member) as archive,
        ):
            for key, members in groupby(_files(archive), _key):
                place, files, size = f"{path}, sample {key}", {}, 0
                for member in members:
                    if (size := size + member.size) > MAX_RECORD:
                        raise error_at(place, TOO_LONG)
                    content = archive.extractfile(member)
                    files[member.name.removeprefix(f"{key}.")] = content.read() if content else b""
                yield Record(place, _columns(files, key, place), size)
    except tarfile.TarError as error:
        raise error_at(place, f"cannot be read as tar: {first_line(error)}") from None


def _files(archive: Any) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # or they would all be kept
        if member.isfile() and not Path(member.name).name.startswith("."):
            yield member


def _key(member: tarfile.TarInfo) -> str:
    return re.sub(r"\.[^/]*$", "", member.name)


def _in_order(name: str) -> list[tuple[int, str]]:
    return [(len(word) if word.isdigit() else 0, word) for word in re.split(r"(\d+)", name)]


def _columns(files: dict[str, bytes], key: str, place: str) -> dict[str, Any]:
    stated: dict[str, Any] = {}
    own: dict[str, Any] = {}
    pictures = {name: None for name in files if _COLUMNS.get(_suffix(name)) == "images"}

    def with_pictures(values: dict[str, Any]) -> dict[str, Any]:
        """The JSON may name files that lie beside it, in an order of its own."""

        def found(value: Any) -> Any:
            name = (
                Path(value).name.removeprefix(f"{Path(key).name}.")
                if isinstance(value, str)
                else ""
            )
            if isinstance(value, list):
                return list(map(found, value))
            if name in files and _COLUMNS.get(_suffix(name)) == "images":
                pictures.pop(name, None)
                return files[name]
            return value

        return {k: found(v) if k in _NAMING_KEYS else v for k, v in values.items()}

    for name in files:
        suffix = _suffix(name)
        try:
            if suffix in _COLUMNS:
                own[_COLUMNS[suffix]] = name
            elif suffix == "json":
                value = json.loads(files[name], object_hook=with_pictures)
                stated |= value if isinstance(value, dict) else {"messages": value}
            elif suffix == "txt":
                own["text" if name == suffix else name] = files[name].decode("utf-8-sig")
            else:
                own[name] = files[name].decode(errors="replace")
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else first_line(error)
            raise error_at(place, f"its {name} cannot be read: {cause}") from None
    own.pop("images", None)
    if pictures:  # that it does not name
        stated.pop("image", None)
        own["images"] = [files[name] for name in sorted(pictures, key=_in_order)]
    return stated | own


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()
