"""From what a record has for a picture to its bytes: a path, a URL, or the picture itself."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lightron_core.api import LightronError, as_path, first_line, is_url
from lightron_core.api.data import MAX_RECORD, Attachment, Processor, Record, SourceOptions

_IN_BASE64 = "/9j/4", "/9j/2", "iVBORw0KGg"  # how a JPEG and a PNG begin
_TOO_LARGE = f"is past the limit of {MAX_RECORD >> 20} MiB"


def read_picture(
    value: Any, record: Record, processor: Processor, source: SourceOptions
) -> Attachment:
    if isinstance(value, Attachment):
        return value
    if isinstance(value, Mapping):  # datasets' Image, or OpenAI's `image_url`
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if isinstance(value, str) and value.startswith(_IN_BASE64):
        value = f"data:,{value}"
    name, file = "in it", None
    try:
        if isinstance(value, str | Path) and not str(value).startswith("data:"):
            path = _path_of(str(value), record, source)
            name = f"{path!s:.300}"
            if is_url(str(value)) and is_url(path) and not source.fetch_images:
                raise LightronError(
                    "is not fetched. To allow that, set `dataset.fetch_images: true`"
                )
            content, file = _read(path), None if is_url(path) else str(path.absolute())
        else:
            content = _own_bytes(value)
        picture = processor.describe(content, record.place)
    except LightronError as error:
        is_of_setup = str(error).startswith(("model.", "pictures need"))
        raise error if is_of_setup else LightronError(f"the picture {name} {error}") from None
    return replace(picture, file=file, content=None) if file else picture


def _path_of(name: str, record: Record, source: SourceOptions) -> Path:
    if name.startswith("file://"):
        return Path(unquote(name.removeprefix("file://")))
    if is_url(name) or Path(name).is_absolute():
        return as_path(name)
    if source.image_folder:
        return as_path(source.image_folder) / name
    return record.file.parent / name if record.file else Path(name)


def _download(url: str) -> bytes:
    import httpx

    content = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > MAX_RECORD:
                    raise LightronError(_TOO_LARGE)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise LightronError(f"cannot be fetched: {first_line(error)}") from None
    return bytes(content)


def _read(path: Path) -> bytes:
    if str(path).startswith(("http://", "https://")):
        return _download(str(path))
    try:
        if not is_url(path) and not path.is_file():
            raise LightronError(
                "is missing. Relative paths begin in dataset.image_folder, or else beside the data"
            )
        with path.open("rb") as stream:
            content = stream.read(MAX_RECORD + 1)
    except (OSError, ValueError) as error:
        raise LightronError(f"cannot be read: {first_line(error)}") from None
    if len(content) > MAX_RECORD:
        raise LightronError(_TOO_LARGE)
    return content


def _own_bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str):
        try:
            return base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise LightronError("is a data URL that is not valid base64") from None
    if type(value).__module__.startswith("PIL."):
        from PIL import ImageOps

        file = BytesIO()
        ImageOps.exif_transpose(value).convert("RGB").save(file, "PNG", compress_level=1)
        return file.getvalue()
    raise LightronError(f"must be a path, a data URL or bytes, found {value!r:.60}")
