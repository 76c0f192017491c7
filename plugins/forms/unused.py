"""Which of a record's unused columns the user must hear of: text, weights and pictures."""

import re
from typing import Any

from lightron_plugins.forms.values import plain_name

_PICTURES = re.compile(
    r"(images?|imgs?|pictures?|photos?|videos?)([ _](urls?|paths?|files?|\d+))?|pixel_values"
)
_OTHER_MEDIA = re.compile(r"(video|audio)s?([ _](urls?|paths?|files?|\d+))?")
_WEIGHTS = re.compile(r"(.*[ _])?(weights?|masks?)")
_BOOKKEEPING = re.compile(
    r"(.*[ _.])?(ids?|uuid|idx|index|hash|url|date|timestamp)|source|split|lang(uage)?|unnamed.*|"
)
_PICTURE_FILES = b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"


def is_for_pictures(name: str) -> bool:
    return bool(_PICTURES.fullmatch(plain_name(name)))


def other_medium(name: str) -> str | None:
    match = _OTHER_MEDIA.fullmatch(plain_name(name))
    return match and match[1]


def is_for_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(plain_name(name)))


def is_bookkeeping(name: str) -> bool:
    """It says where a record is from, and nobody expects it to be learned."""
    return bool(_BOOKKEEPING.fullmatch(plain_name(name)))


def is_empty(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or value in ("", "[]") or value != value


def holds_file(value: Any) -> bool:
    is_word = isinstance(value, str) and len(value) < 20 and value.isalpha()  # such as "no"
    return not (is_empty(value) or is_word or isinstance(value, int | float))


def holds_picture(name: str, value: Any) -> bool:
    if is_for_pictures(name):
        return holds_file(value)
    first = value[0] if isinstance(value, list) and value else value
    content = first.get("bytes") if isinstance(first, dict) else first
    is_decoded = type(content).__module__.startswith("PIL.")
    return is_decoded or (isinstance(content, bytes) and content.startswith(_PICTURE_FILES))


def only_illustrates(name: str, text: Any) -> bool:
    """A link beside a plain text that does not refer to it, as corpora of news have."""
    return "url" in plain_name(name) and isinstance(text, str) and "<image>" not in text


def holds_text(value: Any) -> bool:
    """A list or an object is judged by its first items."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(holds_text, value[:8]))
    return isinstance(value, str) and any(letter.isalpha() for letter in value[:200])
