"""CSV and TSV as spreadsheets save them: with any delimiter, and maybe a title above the header."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from lightron_core.api import (
    LightronError,
    error_at,
)
from lightron_core.api.data import MAX_RECORD, Cell, Form, Record
from lightron_plugins.sources.plain_text import Lines


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(
    path: Path, head: list[str], form: Form, has_tabs: bool
) -> tuple[int, str, list[str]]:
    """The first line, and the delimiter, that give the columns of an example."""
    delimiters = "\t,;|" if has_tabs else ",;\t|"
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


def read_table(path: Path, stream: TextIO, form: Form, has_tabs: bool) -> Iterator[Record]:
    csv.field_size_limit(2 * MAX_RECORD)
    source = Lines(path, stream)
    head = []
    for line in islice(source, 20):  # a title may stand above the header
        head.append(line)
        source.end_record()
        if len(line) > 1 << 20:
            break
    if not "".join(head).strip(' \t\n,;|"'):
        return
    above, delimiter, names = _find_header(path, head, form, has_tabs)
    padded = f"{delimiter} " in head[above]
    rows = csv.reader(
        chain(head[above + 1 :], source), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    use = form.use_of(names)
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
