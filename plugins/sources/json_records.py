"""JSON values one after another, or in an array, without reading the whole file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from lightron_core.api import (
    TOO_DEEP,
    error_at,
    first_line,
)
from lightron_core.api.data import MAX_RECORD, TOO_LONG, Record

_SPACE = re.compile(r"[\s\ufeff\x1a]*")


class _JsonStream:
    def __init__(self, path: Path | str, stream: TextIO) -> None:
        self._path, self._stream = path, stream
        self._text, self._at, self.line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    @property
    def place(self) -> str:
        return f"{self._path}:{self.line}"

    def _refill(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_RECORD:
            raise error_at(self.place, TOO_LONG)
        wanted = min(max(1 << 20, len(rest)), MAX_RECORD + 1 - len(rest))
        if more := self._stream.read(wanted):
            self._text = rest + more
            self._at = 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """The next character that is no white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._refill():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self._at += 1
        return found

    def record(self) -> Record:
        while True:
            try:
                values, end = self._decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # With a whole line after it, the fault is not that the buffer ended.
                if "\n" in self._text[error.pos :] or not self._refill():
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    fault = error.msg.removesuffix(" at").removesuffix(" starting")
                    cause = f"this is not valid JSON: {fault} on line {line}"
                    raise error_at(self.place, cause) from None
            except RecursionError:
                raise error_at(self.place, TOO_DEEP) from None
            except ValueError as error:
                raise error_at(
                    self.place, f"this JSON cannot be read: {first_line(error)}"
                ) from None
        record = Record(self.place, values, end - self._at)
        self._advance(end)
        return record


def read_json_records(path: Path | str, stream: TextIO) -> Iterator[Record]:
    """JSON lines or an array, whatever the extension says."""
    source = _JsonStream(path, stream)
    while source.peek():
        if not source.take("["):
            yield source.record()
            source.take(",")
            continue
        while not source.take("]"):
            if not source.peek():
                raise error_at(source.place, "the file ends before its array is closed")
            yield source.record()
            if not source.take(",") and source.peek() not in ("]", ""):
                raise error_at(source.place, "expected a comma between the array's items")
