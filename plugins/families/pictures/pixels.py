"""From a picture's bytes to its size and its pixels, as transformers' `load_image` gives them."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from lightron_core.api import LightronError, error_at, first_line
from lightron_core.api.data import Attachment

# Pillow has more, some of which start other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
_TURNS_A_PNG = b"eXIf", b"Raw profile type exif", b"Orientation"


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise LightronError("pictures need Pillow: pip install 'lightron[pictures]'") from None
    return Image


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def checked_size(content: bytes) -> tuple[int, int]:
    """Its upright width and height. A file that ends early is found now, and not in a step."""
    with _opened(content) as image:
        if image.format == "PNG" and not any(mark in content for mark in _TURNS_A_PNG):
            image.verify()
            return image.size
        if image.format in ("JPEG", "MPO"):
            width, height = image.size
            image.draft("L", (1, 1))  # an eighth of each side, which skips most of the work
            is_turned = image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
            _upright(image)
            return (height, width) if is_turned else (width, height)
        return _upright(image).size


def decoded(picture: Attachment) -> Any:
    """An RGB image."""
    try:
        content = picture.content or Path(str(picture.file)).read_bytes()
        if digest_of(content) != picture.digest:
            raise LightronError("has changed since the run read its size")
        with _opened(content) as image:
            return _upright(image).convert("RGB")
    except (LightronError, OSError) as error:
        cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
        raise error_at(picture.place, f"the picture {picture.file or 'in it'} {cause}") from None


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    return ImageOps.exif_transpose(image)


@contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    library = pillow()
    try:
        with warnings.catch_warnings(action="ignore", category=library.DecompressionBombWarning):
            image = library.open(BytesIO(content), formats=_FORMATS)
        limit = library.MAX_IMAGE_PIXELS
        if limit and image.width * image.height > limit:  # Pillow only warns, up to twice that
            raise library.DecompressionBombError
        yield image
    except library.DecompressionBombError:
        raise LightronError(f"is past the limit of {library.MAX_IMAGE_PIXELS:,} pixels") from None
    except library.UnidentifiedImageError:
        raise LightronError(f"is none of {', '.join(_FORMATS)}, or is damaged") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise LightronError(f"is truncated or damaged ({first_line(error)})") from None
