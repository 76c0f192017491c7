"""A source that reads a table or a query of SQLite files, and never writes to them.

It takes every name that ends in `.sqlite` or begins with `sqlite:`. Its options go in `source`:

    dataset: {name: notes.sqlite, source: {sqlite: {table: drafts}}}
    dataset: {name: "sqlite:app.db", source: {sqlite: {query: "SELECT body AS text FROM posts"}}}
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lightron_core.api import LightronError, Options, nearest_path, suggest
from lightron_core.api.data import Cell, Part, Reading, Record, Records, Source

TABLES = (
    "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
)


class SqliteOptions(Options):
    table: str | None = None
    """The table or view to read. A file that has only one needs no choice."""
    query: str | None = None
    """A SELECT to read instead. It must give the same rows in the same order each time."""


@contextmanager
def connected(path: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{path.as_uri()}?mode=ro"  # as_uri escapes the ?, # and % of a file's name
    try:
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
            yield database
    except sqlite3.Error as error:
        raise LightronError(f"{path}: {error}.") from error


class Rows(Records):
    def __init__(self, queries: list[tuple[Path, str]]) -> None:
        self._queries, self._paths = queries, [path for path, _ in queries]
        super().__init__(self._rows, self._paths)

    def key(self) -> Any:
        return self._with_logs().key()

    def parts(self) -> list[Part]:
        return self._with_logs().parts()

    def _with_logs(self) -> Records:
        # A commit may change only the -wal file, which comes and goes. Readers leave an empty one.
        logs = [Path(f"{path}-wal") for path in self._paths]
        logs = [log for log in logs if log.exists() and log.stat().st_size]
        return Records(self._rows, self._paths + logs)

    def _rows(self) -> Iterator[Record]:
        for path, query in self._queries:
            with connected(path) as database:
                rows = database.execute(query)
                columns = [column[0] for column in rows.description]
                if len(set(columns)) < len(columns):
                    raise LightronError(f"{path}: the columns {columns} repeat a name. Use AS.")
                for number, row in enumerate(rows, 1):
                    # SQLite has no lists. A Cell is text that a form may read as one.
                    cells = [Cell(value) if isinstance(value, str) else value for value in row]
                    values = dict(zip(columns, cells, strict=True))
                    yield Record(f"{path}, row {number}", values, sum(len(str(v)) for v in row))


class Sqlite(Source):
    """A table or a query of a SQLite file."""

    api_version = 1
    options_model = SqliteOptions
    description = "a SQLite file"

    def open(self, reading: Reading) -> Records:
        if self.options.table is not None and self.options.query is not None:
            raise self.error("give a table or a query, not both.")
        paths = [Path(name.removeprefix("sqlite:")).expanduser() for name in reading.options.names]
        for path in paths:
            if not path.is_file():
                raise LightronError(f"{path}: there is no such file. {nearest_path(path)}")
        # The -wal file lies beside the database itself, not beside a link to it.
        return Rows([(path, self._query(path)) for path in map(Path.resolve, paths)])

    def _query(self, path: Path) -> str:
        table, query = self.options.table, self.options.query
        with connected(path) as database:
            if query is not None:  # only a SELECT can stand here, and no row is read
                database.execute(f"SELECT * FROM ({query.strip().rstrip(';')}\n) LIMIT 0")
                return query
            tables = [name for (name,) in database.execute(TABLES)]
        if table is None and len(tables) == 1:
            [table] = tables
        if table not in tables:
            cause = "needs a table or a query" if table is None else f"has no table {table!r}"
            raise self.error(f"{path} {cause}. {suggest(table or '', tables)}")
        return 'SELECT * FROM "{}"'.format(table.replace('"', '""'))
