"""Plain text, as a record for each file, paragraph or line."""

import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

from lightron_core.api import (
    error_at,
)
from lightron_core.api.data import MAX_RECORD, TOO_LONG, Record

_PART = 16 << 10  # characters in one part of a long text


class Lines:
    """The lines of a stream. Those of one record may together not pass the limit."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self._path, self._stream = path, stream
        self._number = self._first = 1
        self._room = MAX_RECORD

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(self._room + 2):
            self._room -= len(line.removesuffix("\n"))
            if self._number > self._first:
                self._room -= 1  # the line break before it
            if self._room < 0:
                raise error_at(f"{self._path}:{self._first}", TOO_LONG)
            self._number += 1
            yield line

    def end_record(self) -> None:
        self._first, self._room = self._number, MAX_RECORD


def read_text(path: Path, stream: TextIO, unit: str) -> Iterator[Record]:
    if unit == "file":
        yield from _parts(path, stream)
        return
    source = Lines(path, stream)
    text = io.StringIO()
    first = 0
    for number, line in enumerate(chain(source, [""]), 1):
        if line.strip():
            text.write(line)
            first = first or number
        if unit == "line" or not line.strip():
            source.end_record()
            if first:
                whole = text.getvalue()
                yield Record(f"{path}:{first}", {"text": whole.removesuffix("\n")}, len(whole))
                text = io.StringIO()
                first = 0


def _parts(path: Path, stream: TextIO) -> Iterator[Record]:
    """One text in parts that end with a line, so that all cores can tokenise it."""
    line, opens = 1, True
    part = stream.read(_PART) + stream.readline(_PART)
    while part:
        following = stream.read(_PART) + stream.readline(_PART)
        text = part if following else part.rstrip("\n") + "\n"  # however the editor ended the file
        yield Record(f"{path}:{line}", {"text": text}, len(part), opens, not following)
        line = line + part.count("\n")
        opens = False
        part = following
