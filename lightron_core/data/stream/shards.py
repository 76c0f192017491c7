"""Cuts a source into shards: parts that can be read alone, and that are known without reading."""

import io
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from lightron_core.config.data import SourceOptions
from lightron_core.data.columnar import count_row_groups, read_columnar
from lightron_core.data.examples import Tokens
from lightron_core.data.readers import ReadOptions, read_file, read_json_records
from lightron_core.data.records import MAX_RECORD, TOO_LONG, Record
from lightron_core.data.sources import Found, read_source_file, records_of
from lightron_core.data.token_files import TokenFile
from lightron_core.data.values import error_at
from lightron_core.errors import LightronError, ReadError, first_line
from lightron_core.loading.progress_bars import without_bars
from lightron_core.remote import retried

_BLOCK = 512 << 10  # bytes of JSON lines in a shard
_FEW_FILES = 64  # up to this many are looked into at the start; more are shards enough themselves
_LARGE = 1 << 40  # stands for a size that is not known


@dataclass(frozen=True)
class _Part:
    """One file, or one data set of the hub."""

    key: Any
    size: int
    shards: int
    read: Callable[[int], Iterator[Record]]


class Shards:
    def __init__(
        self, found: list[Found], options: SourceOptions, reading: ReadOptions, vocab: int
    ) -> None:
        self._options, self._reading, self._vocab = options, reading, vocab
        self._are_few = sum(len(each.files) for each in found) <= _FEW_FILES
        self._parts = [part for each in found for part in self._parts_of(each)]
        self._firsts = list(accumulate((part.shards for part in self._parts), initial=0))
        self.key = [(part.key, part.size, part.shards) for part in self._parts]
        self.size = sum(part.size for part in self._parts)

    def __len__(self) -> int:
        return self._firsts[-1]

    def read(self, number: int) -> Iterator[Record]:
        index = bisect_right(self._firsts, number) - 1
        return self._parts[index].read(number - self._firsts[index])

    def _parts_of(self, found: Found) -> list[_Part]:
        if found.kind == "hub":
            return [self._hub_part(found)]
        try:
            return [self._file_part(path, found.kind) for path in found.files]
        except OSError as error:
            raise LightronError(f"{error.filename}: cannot be read: {error.strerror}.") from None

    def _file_part(self, path: Path, kind: str) -> _Part:
        size = path.stat().st_size
        suffix = path.suffix.lower()
        reading = self._reading
        part = partial(_Part, path.name, size)
        if kind == "builtin":
            return part(1, lambda _: iter([read_source_file(path)]))
        if kind == "token files":
            file = cache(lambda: TokenFile(path, self._options, self._vocab))
            count = math.ceil(size / _BLOCK)
            return part(count, lambda number: _read_tokens(file(), number, count))
        if suffix == ".parquet" and self._are_few:
            read = partial(read_columnar, path, suffix, reading.columns)
            return part(count_row_groups(path), lambda number: read(range(number, number + 1)))
        if suffix in (".jsonl", ".ndjson", ".json") and size > _BLOCK and not reading.encoding:
            has_lines = cache(lambda: _has_json_lines(path))
            if not self._are_few or has_lines():
                return part(
                    math.ceil(size / _BLOCK), partial(_read_block, path, reading, has_lines)
                )
        return part(1, lambda _: read_file(path, reading))

    def _hub_part(self, found: Found) -> _Part:
        import datasets

        name = found.name
        subset = self._options.subset
        split = self._options.split or "train"
        how = {"split": split, "revision": found.commit, "streaming": True}
        try:
            with without_bars(datasets.logging):
                whole = retried(
                    lambda: datasets.load_dataset(name, subset, **how), _is_connection_error
                )
        except Exception as error:  # datasets and the hub's client raise many kinds
            raise LightronError(f"{name}: cannot be loaded: {first_line(error)}") from None
        count, columns = whole.num_shards, self._reading.columns

        def read(number: int) -> Iterator[Record]:
            place = f"{name}, shard {number}"
            return records_of(place, lambda _: whole.shard(count, number), columns)

        return _Part([name, subset, split, found.commit], _LARGE, count, read)


def _is_connection_error(error: Exception) -> bool:
    return isinstance(error, ConnectionError | TimeoutError)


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
    yield from read_json_records(place, io.StringIO(text, newline=None), reading)
