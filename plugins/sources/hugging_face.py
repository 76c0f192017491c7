"""Data sets of the `datasets` library: on the hub, or saved in a folder."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lightron_core.api import LightronError, as_path, first_line, is_url, nearest_path, suggest
from lightron_core.api.data import Form, Part, ReadError, Reading, Record, Records, retried
from lightron_core.api.family import without_bars
from lightron_plugins.sources.columnar import read_batches
from lightron_plugins.sources.files import FileRecords
from lightron_plugins.sources.names import ByName

_LARGE = 1 << 40  # stands for a size that is not known


class HubSets(ByName):
    """A data set of the Hugging Face hub, kept to one commit."""

    reads = "subset", "split", "revision", "columns"
    description = "a hub data set"

    def find(self, name: str, reading: Reading) -> Records:
        try:
            commit = reading.hub.dataset_commit(name, reading.options.revision)
        except LightronError as error:
            raise LightronError(f"{error} {nearest_path(Path(name))}".strip()) from None
        return _OnHub(name, commit, reading)


class _OnHub(Records):
    def __init__(self, name: str, commit: str, reading: Reading) -> None:
        options = reading.options
        self._name, self._commit, self._form = name, commit, reading.form
        self._subset, self._split = options.subset, options.split or "train"
        # A few examples are streamed; all of them are safer downloaded first.
        streaming = bool(options.max_samples) and "[" not in self._split
        load = partial(self._load, streaming=streaming)
        super().__init__(lambda: records_of(name, load, reading.form), [])

    def key(self) -> Any:
        return [self._name, self._subset, self._split, self._commit]

    def origins(self) -> list[str]:
        return [f"{self._name} ({self._subset}, {self._split})"]

    def parts(self) -> list[Part]:
        import datasets

        try:
            with without_bars(datasets.logging):
                whole = retried(partial(self._load, datasets, True), _is_connection_error)
        except Exception as error:  # datasets and the hub's client raise many kinds
            raise LightronError(f"{self._name}: cannot be loaded: {first_line(error)}") from None
        count = whole.num_shards

        def read(number: int) -> Iterator[Record]:
            place = f"{self._name}, shard {number}"
            return records_of(place, lambda _: whole.shard(count, number), self._form)

        return [Part(self.key(), _LARGE, count, read)]

    def _load(self, datasets: Any, streaming: bool) -> Any:
        how = {"split": self._split, "revision": self._commit, "streaming": streaming}
        return datasets.load_dataset(self._name, self._subset, **how)


def _is_connection_error(error: Exception) -> bool:
    return isinstance(error, ConnectionError | TimeoutError)


class SavedSets(ByName):
    """A folder that `save_to_disk` has written."""

    reads = "split", "columns"
    description = "a saved data set"

    def find(self, name: str, reading: Reading) -> Records:
        folder, split = as_path(name), reading.options.split or "train"
        if (folder / "dataset_dict.json").exists():
            splits = [each.parent.name for each in folder.glob("*/state.json")]
            if split not in splits:
                raise LightronError(f"{folder} has no split {split!r}. {suggest(split, splits)}")
            folder /= split
        elif split != "train":
            raise LightronError(f"{folder} has no splits, so none is called {split!r}.")
        found = FileRecords(sorted(folder.glob("data-*.arrow")), reading)
        if not is_url(folder):  # the library also knows the folder's own order of files
            load = operator.methodcaller("load_from_disk", str(folder))
            found.read = partial(records_of, str(folder), load, reading.form)
        return found


def records_of(name: str, load: Callable[[Any], Any], form: Form) -> Iterator[Record]:
    import datasets
    from huggingface_hub.utils import disable_progress_bars

    try:
        with without_bars(datasets.logging), disable_progress_bars():
            batches = load(datasets).with_format("arrow").iter(1024)
        yield from read_batches(name, batches, form)
    except LightronError:
        raise
    except Exception as error:  # datasets and the hub's client raise many kinds
        raise ReadError(f"{name}: cannot be loaded: {first_line(error)}") from None
