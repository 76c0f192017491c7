"""Streams the records of one file, in flat memory, each with the line that it stands on.

`json` and `csv` parse. Arrow's readers, which `datasets` uses, name no line in an error, and refuse
a column of mixed types.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lightron_core.api import (
    DECOMPRESSORS,
    open_text,
)
from lightron_core.api.data import Form, Record
from lightron_plugins.sources.columnar import read_columnar
from lightron_plugins.sources.json_records import read_json_records
from lightron_plugins.sources.plain_text import read_text
from lightron_plugins.sources.tables import read_table
from lightron_plugins.sources.webdataset import read_shard

PLAIN_TEXT = (".txt", ".text", ".md")
_JSON = (".json", ".jsonl", ".ndjson")
FORMATS = (*PLAIN_TEXT, *_JSON, ".csv", ".tsv", ".tar", ".parquet", ".arrow")
TOKEN_FILES = (".bin", ".npy")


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
            if suffix in PLAIN_TEXT:
                yield from read_text(path, stream, reading.text_unit)
            elif suffix in _JSON:
                yield from read_json_records(path, stream)
            else:
                yield from read_table(path, stream, reading.form, has_tabs=suffix == ".tsv")
