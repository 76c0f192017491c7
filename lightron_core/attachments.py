"""An attachment: an input that is no text, such as a picture, for which some tokens stand."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightron_core.errors import error_at

ATTACHMENTS = "attachments"
"""In a row that has any: each attachment at its first token, and None at the other tokens."""


@dataclass(frozen=True)
class Attachment:
    """What is known of it without decoding it. Its tokens are never parted, and are no targets."""

    place: str
    """Of its record, for messages."""
    digest: str
    """Of its bytes."""
    length: int
    """The tokens that stand for it."""
    cost: int
    """The work of encoding it, in the tower's own unit."""
    details: dict[str, Any]
    """What the model's processor has noted of it. It is JSON."""
    file: str | None = None
    content: bytes | None = field(default=None, repr=False)
    """Its bytes, if it has no local `file`."""
    loaded: Any = field(default=None, repr=False, compare=False)
    """The tower's inputs, if they were made ahead of time."""

    def check_fits(self, seq_length: int) -> None:
        if self.length > seq_length:
            raise error_at(
                self.place,
                f"a picture takes {self.length:,} tokens, and training.seq_length is "
                f"{seq_length:,}. Raise that, or make pictures smaller with model.processor",
            )


Attached = Mapping[int, Attachment]
"""Each by the index of its first token."""


def shifted(attached: Attached, by: int) -> dict[int, Attachment]:
    return {start + by: each for start, each in attached.items()}


def cut_before(attached: Attached, stop: int, seq_length: int) -> int:
    """`stop`, or the start of the attachment that a cut there would part."""
    for start, each in attached.items():
        if start < stop < start + each.length:
            each.check_fits(seq_length)
            return start
    return stop


def with_attachments(row: dict[str, Any], attached: Attached, index: np.ndarray) -> dict[str, Any]:
    """`index` has the index of each of the row's tokens, as `attached` counts them."""
    if len(columns := np.flatnonzero(np.isin(index, list(attached))) if attached else ()):
        row[ATTACHMENTS] = np.full(len(index), None)
        row[ATTACHMENTS][columns] = [attached[start] for start in index[columns]]
    return row


def attached_to(row: Mapping[str, Any]) -> dict[int, Attachment]:
    return {column: each for column, each in enumerate(row.get(ATTACHMENTS, ())) if each}
