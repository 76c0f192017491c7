"""The attachments of a token store.

attachments.bin has a line of JSON for each, and after it the bytes of one that has no file of its
own. attachment-ends.bin has the offset where each ends, and attachment-spans.bin its first token
and the one after its last (both int64). attachment-files.bin names the files, one a line.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lightron_core.attachments import Attached, Attachment
from lightron_core.cache import CachedArray, file_stamps
from lightron_core.errors import LightronError

_NAMES = "attachments.bin", "attachment-ends.bin", "attachment-spans.bin", "attachment-files.bin"


class AttachmentWriter:
    def __init__(self, open_file: Callable[[str], BinaryIO]) -> None:
        self._items, self._ends, self._spans, self._files = map(open_file, _NAMES)

    def add(self, start: int, attachment: Attachment) -> bytes:
        """Returns what identifies it, wherever its file lies."""
        described = asdict(attachment)
        content = described.pop("content") or b""
        self._items.write(json.dumps(described).encode() + b"\n" + content)
        self._ends.write(np.int64(self._items.tell()).tobytes())
        self._spans.write(np.array([start, start + attachment.length], np.int64).tobytes())
        if attachment.file:
            self._files.write(json.dumps(attachment.file).encode() + b"\n")
        return f"{start} {attachment.digest}".encode()


def stamp_of_attachments(folder: Path, origins: list[str]) -> str | None:
    """It changes when an attached file does, or the data moves. None without attachments."""
    if not (names := folder / _NAMES[-1]).exists():
        return None
    stamp = hashlib.sha256(repr(origins).encode())
    with names.open("rb") as lines:
        for line in lines:
            try:
                stamp.update(repr(file_stamps([Path(json.loads(line))])).encode())
            except LightronError:  # reading the data again will name the record
                stamp.update(b"missing")
    return stamp.hexdigest()


class AttachmentStore:
    def __init__(self, folder: Path) -> None:
        self._items = CachedArray(folder / _NAMES[0], np.uint8)
        self._ends = CachedArray(folder / _NAMES[1], np.int64)
        self._spans = CachedArray(folder / _NAMES[2], np.int64).read()

    def starting_within(self, start: int, stop: int) -> Attached:
        # The spans ascend, so a token lies after as many borders as a search says.
        first, last = ((self._spans.searchsorted([start, stop]) + 1) // 2).tolist()
        return {int(self._spans[2 * n]) - start: self._read(n) for n in range(first, last)}

    def cut_before(self, stop: int, seq_length: int) -> int:
        """`stop`, or the start of the attachment that a cut there would part."""
        after = int(self._spans.searchsorted(stop))
        if after % 2 == 0 or self._spans[after] == stop:
            return stop
        if self._spans[after] - self._spans[after - 1] > seq_length:
            self._read(after // 2).check_fits(seq_length)
        return int(self._spans[after - 1])

    def _read(self, number: int) -> Attachment:
        start, stop = [0, *self._ends.read(max(0, number - 1), number + 1).tolist()][-2:]
        described, _, content = self._items.read(start, stop).tobytes().partition(b"\n")
        return Attachment(**json.loads(described), content=content or None)
