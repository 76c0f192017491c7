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
    **dict.fromkeys(["mp4", "webm", "mkv", "avi", "mov"], "video"),
    **dict.fromkeys(["wav", "flac", "mp3", "ogg", "opus"], "audio"),
}


def read_shard(path: Path) -> Iterator[Record]:
    place = str(path)
    try:
        with open_binary(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for key, members in groupby(_files(archive), _key):
                place, files, size = f"{path}, sample {key}", {}, 0
                for member in members:
                    if (size := size + member.size) > MAX_RECORD:
                        raise error_at(place, TOO_LONG)
                    content = archive.extractfile(member)
                    files[member.name.removeprefix(f"{key}.")] = content.read() if content else b""
                yield Record(place, _columns(files, place), size)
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


def _columns(files: dict[str, bytes], place: str) -> dict[str, Any]:
    stated: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for name in sorted(files, key=_in_order):
        suffix = name.rpartition(".")[2].lower()
        try:
            if suffix in _COLUMNS:
                own.setdefault(_COLUMNS[suffix], []).append(files[name])
            elif suffix == "json":
                value = json.loads(files[name])
                stated |= value if isinstance(value, dict) else {"messages": value}
            elif suffix == "txt":
                own["text" if name == suffix else name] = files[name].decode("utf-8-sig")
            else:
                own[name] = files[name].decode(errors="replace")
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else first_line(error)
            raise error_at(place, f"its {name} cannot be read: {cause}") from None
    if "images" in own:  # the JSON may name the files that lie beside it
        stated.pop("image", None)
    return stated | own
