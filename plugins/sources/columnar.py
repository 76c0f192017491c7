"""Records from Arrow tables: Parquet and Arrow files, and the data sets of `datasets`."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from lightron_core.api import TOO_DEEP, error_at, first_line, open_binary
from lightron_core.api.data import MAX_RECORD, TOO_LONG, Form, ReadError, Record

_ROWS = 1024


@contextmanager
def _opened(path: Path, suffix: str) -> Iterator[Any]:
    import pyarrow

    try:
        with open_binary(path) as stream:
            yield stream
    except (pyarrow.ArrowException, OSError, MemoryError, BadZipFile) as error:
        if isinstance(error, OSError) and error.errno:
            raise ReadError(f"{path}: cannot be read: {error.strerror}.") from None
        raise error_at(str(path), f"cannot be read as {suffix[1:]}: {first_line(error)}") from None


def count_row_groups(path: Path) -> int:
    import pyarrow.parquet

    with _opened(path, ".parquet") as stream:
        return int(pyarrow.parquet.ParquetFile(stream).num_row_groups)


def read_columnar(
    path: Path, suffix: str, form: Form, groups: range | None = None
) -> Iterator[Record]:
    """`groups` picks some of a Parquet file's row groups."""
    import pyarrow

    with _opened(path, suffix) as stream:
        before = 0
        if suffix == ".parquet":
            import pyarrow.parquet

            file = pyarrow.parquet.ParquetFile(stream)
            groups = groups or range(file.num_row_groups)
            before = sum(file.metadata.row_group(n).num_rows for n in range(groups.start))
            batches = _parquet_batches(path, file, form, groups, before + 1)
        elif stream.peek(6)[:6] == b"ARROW1":
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        yield from read_batches(str(path), batches, form, before)


def _of_examples(schema: Any, form: Form) -> Sequence[str]:
    use = form.use_of(schema.names)
    return use.read if use else ()


def _used(schema: Any, form: Form) -> list[str]:
    """The columns that examples are made of or, for the message that there are none, all.

    Those that may hold pictures or weights are read too, so that none is lost in silence.
    """
    if not (use := form.use_of(schema.names)):
        return list(schema.names)
    pictures = (name for name in use.others if "bytes: binary" in str(schema.field(name).type))
    return sorted({*use.read, *use.checked, *pictures})


def _unread_texts(schema: Any, used: list[str]) -> dict[str, str]:
    """A word that stands for each column of text which is not read."""
    texts = (field.name for field in schema if "string" in str(field.type))
    return {name: "text" for name in texts if name not in used}


def _parquet_batches(path: Path, file: Any, form: Form, groups: range, first: int) -> Iterator[Any]:
    used = _used(file.schema_arrow, form)
    for number in groups:
        group = file.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        size = sum(
            c.total_uncompressed_size for c in chunks if c.path_in_schema.split(".")[0] in used
        )
        if size > (MAX_RECORD + 4096) * max(1, group.num_rows):  # known before it is unpacked
            raise error_at(f"{path}, row {first}", TOO_LONG)
        # Parquet stores a repeated value once, so each row may be as large as the whole group.
        rows = max(1, min(_ROWS, 16 * MAX_RECORD // max(1, size)))
        for batch in file.iter_batches(rows, row_groups=[number], columns=used):
            for name, word in _unread_texts(file.schema_arrow, used).items():
                batch = batch.append_column(name, [word] * batch.num_rows)
            yield batch
        first += group.num_rows


def read_batches(origin: str, batches: Any, form: Form, number: int = 0) -> Iterator[Record]:
    """The rows of Arrow batches, without converting columns that no example uses."""
    for whole in batches:
        used = _used(whole.schema, form)
        batch, unread = whole.select(used), _unread_texts(whole.schema, used)
        restorers = {field.name: _restorer(field.type) for field in batch.schema}
        for part in _slices(batch):
            # A stream's windows go by this size, so other columns must not count.
            size = part.select(_of_examples(whole.schema, form) or used).nbytes // part.num_rows
            if size > MAX_RECORD:
                raise error_at(f"{origin}, row {number + 1}", TOO_LONG)
            for stored in part.to_pylist():
                number += 1
                place = f"{origin}, row {number}"
                try:
                    values = {name: restorers[name](value) for name, value in stored.items()}
                except RecursionError:
                    raise error_at(place, TOO_DEEP) from None
                except ValueError as error:
                    raise error_at(place, f"this is not valid JSON: {first_line(error)}") from None
                yield Record(place, values | unread, max(1, size))


def _slices(batch: Any) -> Iterator[Any]:
    """Parts of `batch` that are each within the limit of a record, or are a single row."""
    if batch.num_rows > _ROWS or (batch.num_rows > 1 and batch.nbytes > MAX_RECORD):
        half = batch.num_rows // 2
        yield from _slices(batch.slice(0, half))
        yield from _slices(batch.slice(half))
    elif batch.num_rows:
        yield batch


def _as_it_is(value: Any) -> Any:
    return value


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """A function that gives a value of this Arrow type back as it was before it was stored.

    Arrow gives each object in a column the keys of all the others, with nulls. `datasets` stores
    objects whose keys differ as JSON text.
    """
    from pyarrow import types

    def unless_null(restore: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda value: None if value is None else restore(value)

    if getattr(kind, "extension_name", "") == "arrow.json":
        return unless_null(json.loads)
    if types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return unless_null(lambda x: {k: fields[k](v) for k, v in x.items() if v is not None})
    if types.is_map(kind):
        item = _restorer(kind.item_type)
        return unless_null(lambda pairs: {key: item(value) for key, value in pairs})
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and (item := _restorer(kind.value_type)) is not _as_it_is:
        return unless_null(lambda items: list(map(item, items)))
    return _as_it_is
