"""The records of a task that reads a data set of its own."""

from collections.abc import Mapping
from pathlib import PurePath

from pydantic import PositiveInt

from lightron_core.api import Options, error_at, suggest
from lightron_core.api.data import Record, SourceOptions
from lightron_core.api.sampling import Task


class DataOptions(Options):
    name: str
    """A file, folder, URL or hub data set, as in `dataset.name`."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """The split of a hub data set or a folder."""
    max_samples: PositiveInt | None = None
    """Use only this many records from the start."""
    columns: dict[str, str] = {}  # noqa: RUF012
    """The data's own names for columns, as in `{prompt: problem}`."""
    label: str | None = None
    """What its metrics' names begin with. By default the data's name."""

    @property
    def title(self) -> str:
        return self.label or PurePath(self.name).name.split(".")[0]


def read_records(task: Task) -> list[Record]:
    """Those that are not empty, with their columns under the usual names too."""
    options: DataOptions = task.options
    source = SourceOptions(**options.model_dump(include={"name", "subset", "split", "max_samples"}))
    records = [record for record in task.setting.records(source, task.place) if record.values]
    if not records:
        raise task.error(f"{options.name} has no record.")
    for place, values, *_ in records:
        if not isinstance(values, Mapping):
            raise error_at(place, f"expected keys and values, found {values!r:.60}")
        if lacking := [name for name in options.columns.values() if name not in values]:
            raise error_at(place, f"it has no column {lacking[0]!r}. {suggest(lacking[0], values)}")
    renamed = ({usual: r.values[own] for usual, own in options.columns.items()} for r in records)
    return [r._replace(values={**r.values, **new}) for r, new in zip(records, renamed, strict=True)]
