"""The values in a record's columns, checked and converted."""

import json
import operator
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import numpy as np

from lightron_core.api import TOO_DEEP, LightronError, is_too_deep
from lightron_core.api.family import NO_TARGET

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def shared_length(first: Iterable[Any], second: Iterable[Any]) -> int:
    """How many items the two begin with alike."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def unused_column(name: str) -> str:
    return f"the column `{name}` is not used"


def plain_name(name: object) -> str:
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


def text_of(value: Any, column: str) -> str:
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise LightronError(f"`{column}` must be text, found {value!r:.60}")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise LightronError(
            f"`{column}` holds half a character: {error.object[error.start]!a}"
        ) from None
    return str(value)


def truth_of(value: Any) -> bool | None:
    """True or false, also as a number or a table's cell. None for anything else."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def parsed(value: Any, column: str, expected: str = "a list") -> Any:
    """A table's cell holds a list or an object as JSON."""
    if not isinstance(value, str):
        return None if value != value else value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError:
        raise LightronError(
            f"`{column}` must be {expected}, found the text {value!r:.60}"
        ) from None


def check_nesting(value: Any) -> None:
    if is_too_deep(value):
        raise LightronError(TOO_DEEP)


def integers_of(value: Any, column: str) -> np.ndarray | None:
    if (value := parsed(value, column)) is None:
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    kind = array.dtype.kind
    is_mask = kind == "b" and "mask" in column
    whole = kind in "iu" or is_mask or (kind == "f" and (array == array.round()).all())
    if array.ndim != 1 or not whole:
        raise LightronError(f"`{column}` must be a list of whole numbers, found {value!r:.60}")
    if is_mask:
        return array.astype(np.int32)
    wrong = (array >= 2**31) | ((array < 0) & ((array != NO_TARGET) | (column != "labels")))
    if wrong.any():
        raise LightronError(f"`{column}` holds {array[wrong][0]}, which is in no vocabulary")
    return array.astype(np.int32)


def numbers_of(value: Any, column: str) -> np.ndarray | None:
    """One number, or a list of them."""
    if isinstance(value, str) and truth_of(value) is not None:  # as a table has true and false
        value = truth_of(value)
    if (value := parsed(value, column, "a number or a list")) is None:
        return None
    try:
        array = np.asarray(value, dtype=np.float32)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    # A list's first token is never a target, so it may be null.
    if array.ndim > 1 or not np.isfinite(array[1:] if array.ndim else array).all():
        raise LightronError(f"`{column}` must be a number or a list of them, found {value!r:.60}")
    return np.nan_to_num(array)
