"""Cuts files into shards for a stream: row groups, or blocks of bytes."""

import io
import json
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

from lightron_core.api import error_at
from lightron_core.api.data import (
    MAX_RECORD,
    TOO_LONG,
    Part,
    ReadError,
    Reading,
    Record,
    Tokens,
)
from lightron_plugins.sources.columnar import count_row_groups, read_columnar
from lightron_plugins.sources.json_records import read_json_records
from lightron_plugins.sources.readers import ReadOptions, read_file
from lightron_plugins.sources.token_files import TokenFile

_BLOCK = 512 << 10  # bytes of JSON lines in a shard


def part_of_records(path: Path, reading: ReadOptions, may_look_inside: bool) -> Part:
    size = path.stat().st_size
    suffix = path.suffix.lower()
    part = partial(Part, path.name, size)
    if suffix == ".parquet" and may_look_inside:
        read = partial(read_columnar, path, suffix, reading.form)
        return part(count_row_groups(path), lambda number: read(range(number, number + 1)))
    if suffix in (".jsonl", ".ndjson", ".json") and size > _BLOCK and not reading.encoding:
        has_lines = cache(lambda: _has_json_lines(path))
        if not may_look_inside or has_lines():
            return part(math.ceil(size / _BLOCK), partial(_read_block, path, reading, has_lines))
    return part(1, lambda _: read_file(path, reading))


def part_of_ids(path: Path, reading: Reading) -> Part:
    size = path.stat().st_size
    file = cache(lambda: TokenFile(path, reading.options, reading.vocab_size))
    count = math.ceil(size / _BLOCK)
    return Part(path.name, size, count, lambda number: _read_tokens(file(), number, count))


def _read_tokens(file: TokenFile, number: int, count: int) -> Iterator[Record]:
    for part in range(file.parts * number // count, file.parts * (number + 1) // count):
        borders, joins = file.examples(range(part, part + 1))
        ids = file.read(int(borders[0]), int(borders[-1]))
        for start, stop in pairwise(borders - borders[0]):
            tokens = Tokens(ids[start:stop], joins=joins and not start)
            yield Record(
                f"{file.path}, token {borders[0] + start:,}", tokens, 4 * int(stop - start)
            )


def _has_json_lines(path: Path) -> bool:
    """Whether it is UTF-8 with a record on each line, judging by the first."""
    try:
        with path.open("rb") as stream:
            line = stream.readline(MAX_RECORD)
        return line.endswith(b"\n") and isinstance(json.loads(line.decode("utf-8-sig")), dict)
    except (ValueError, RecursionError):
        return False
    except OSError as error:
        raise ReadError(f"{path}: cannot be read: {error.strerror}.") from None


def _read_block(
    path: Path, reading: ReadOptions, has_lines: Callable[[], bool], number: int
) -> Iterator[Record]:
    """The records on the lines that begin in one block of bytes."""
    if not has_lines():
        yield from () if number else read_file(path, reading)
        return
    try:
        with path.open("rb") as stream:
            if number:  # the line that the last block's last byte is on belongs to that block
                stream.seek(number * _BLOCK - 1)
                stream.readline(_BLOCK + 1)
            start = stream.tell()
            content = stream.read(max(0, (number + 1) * _BLOCK - start))
            if content and not content.endswith(b"\n"):
                content += stream.readline(MAX_RECORD + 1)
    except OSError as error:
        raise ReadError(f"{path}: cannot be read: {error.strerror}.") from None
    place = f"{path} (after byte {start:,})" if start else str(path)
    if len(content) - content.rfind(b"\n", 0, -1) > MAX_RECORD + 1:
        raise error_at(place, TOO_LONG)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise error_at(
            f"{place}:{line}", "this is not UTF-8 text. Save the file as UTF-8"
        ) from None
    yield from read_json_records(place, io.StringIO(text, newline=None))
