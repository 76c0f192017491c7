"""Streams the records of one file, in flat memory, each with the line that it stands on.

`json` and `csv` parse. Arrow's readers, which `datasets` uses, name no line in an error, and refuse
a column of mixed types.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from lightron_core.api import (
    DECOMPRESSORS,
    TOO_DEEP,
    LightronError,
    error_at,
    first_line,
    open_text,
)
from lightron_core.api.data import MAX_RECORD, TOO_LONG, Cell, Form, Record
from lightron_plugins.sources.columnar import read_columnar
from lightron_plugins.sources.webdataset import read_shard

PLAIN_TEXT = (".txt", ".text", ".md")
TOKEN_FILES = (".bin", ".npy")
_PART = 16 << 10  # characters in one part of a long text
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


@dataclass(frozen=True)
class ReadOptions:
    form: Form
    text_unit: str
    encoding: str | None


def format_of(path: Path) -> str:
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if suffixes and suffixes[-1] in DECOMPRESSORS:
        suffixes.pop()
    return suffixes[-1] if suffixes else ""


def read_file(path: Path, reading: ReadOptions) -> Iterator[Record]:
    if (suffix := format_of(path)) in (".parquet", ".arrow"):
        yield from read_columnar(path, suffix, reading.form)
    elif suffix == ".tar":
        yield from read_shard(path)
    else:
        with open_text(path, reading.encoding) as stream:
            yield from _TEXT_FORMATS[suffix](path, stream, reading)


class _Lines:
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


def _read_text(path: Path, stream: TextIO, reading: ReadOptions) -> Iterator[Record]:
    if reading.text_unit == "file":
        yield from _parts(path, stream)
        return
    source = _Lines(path, stream)
    text = io.StringIO()
    first = 0
    for number, line in enumerate(chain(source, [""]), 1):
        if line.strip():
            text.write(line)
            first = first or number
        if reading.text_unit == "line" or not line.strip():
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


def read_json_records(path: Path | str, stream: TextIO, reading: ReadOptions) -> Iterator[Record]:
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


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(path: Path, head: list[str], form: Form) -> tuple[int, str, list[str]]:
    """The first line, and the delimiter, that give the columns of an example."""
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    tried = []
    for number, line in enumerate(head):
        for delimiter in delimiters:
            names = _cells(line, delimiter)
            # Under a line as wide as itself, it is a row whose cell happens to say `text`.
            widths = (sum(map(bool, _cells(above, delimiter))) for above in head[:number])
            try:
                if max(widths, default=0) < max(2, len(names)) and form.use_of(names):
                    # A table of one column has no delimiter, so commas in it are text.
                    return number, delimiter if len(names) > 1 else "\0", names
            except LightronError as error:
                raise error_at(f"{path}:{number + 1}", error) from None
            if any(names):
                tried.append((number, names))
    number = tried[0][0]
    names = max((names for line, names in tried if line == number), key=len)
    raise error_at(f"{path}:{number + 1}", form.complaint(names))


def _read_table(path: Path, stream: TextIO, reading: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(2 * MAX_RECORD)
    source = _Lines(path, stream)
    head = []
    for line in islice(source, 20):  # a title may stand above the header
        head.append(line)
        source.end_record()
        if len(line) > 1 << 20:
            break
    if not "".join(head).strip(' \t\n,;|"'):
        return
    above, delimiter, names = _find_header(path, head, reading.form)
    padded = f"{delimiter} " in head[above]
    rows = csv.reader(
        chain(head[above + 1 :], source), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    use = reading.form.use_of(names)
    assert use, "the header was chosen for its columns"
    needed = 1 + max(map(names.index, use.required), default=0)
    while True:
        source.end_record()
        place = f"{path}:{above + 2 + rows.line_num}"
        try:
            if (cells := next(rows, None)) is None:
                return
        except csv.Error as error:
            raise error_at(place, f"a quotation mark is out of place ({error})") from None
        if cells == names or not "".join(cells).strip("\x1a \t"):
            continue
        if len(cells) < needed or any(cells[len(names) :]):
            cause = f"{len(cells)} cells under {len(names)} columns"
            raise error_at(place, f"{cause}. Quote a cell that holds {delimiter!r} or a line break")
        yield Record(
            place,
            dict(zip(names, map(Cell, cells), strict=False)),
            sum(map(len, cells)) + len(cells),
        )


_TEXT_FORMATS: dict[str, Callable[[Path, TextIO, ReadOptions], Iterator[Record]]] = {
    **dict.fromkeys(PLAIN_TEXT, _read_text),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json_records),
    **dict.fromkeys([".csv", ".tsv"], _read_table),
}
FORMATS = (*_TEXT_FORMATS, ".tar", ".parquet", ".arrow")
