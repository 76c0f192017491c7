"""What a source is: where records come from."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from lightron_core.cache import content_digest
from lightron_core.config.data import DEFAULT_SOURCE, SourceOptions
from lightron_core.config.options import PluginChoice
from lightron_core.data.examples import Record
from lightron_core.data.form import Form
from lightron_core.engine.component import Component
from lightron_core.engine.registry import Registry
from lightron_core.errors import LightronError
from lightron_core.loading.hub import Hub
from lightron_core.remote import is_url

_KEYS = (
    *("subset", "split", "revision", "columns", "text_unit", "encoding"),
    *("token_dtype", "separator_id"),
)


@dataclass(frozen=True)
class Reading:
    """What a source is asked to open."""

    options: SourceOptions
    """The config's keys for it. `options.names` lists its one or several names."""
    form: Form
    """It says which of a table's columns are needed."""
    packing: str
    hub: Hub
    """It keeps a hub name to one commit, on all ranks and after a resume."""
    vocab_size: int
    inherited: Collection[str] = ()
    """Keys that evaluation data has from the training data, and that need not apply to it."""

    def refuse(self, what: str, *keys: str) -> None:
        """Raise if one of `keys` is set, since it has no meaning for `what`."""
        for key in keys:
            if key not in self.inherited and getattr(self.options, key) not in (None, "auto", {}):
                raise LightronError(f"`{key}` has no meaning for {what}.")


class Part(NamedTuple):
    """A file or table as a stream sees it: in shards, of which each can be read alone."""

    key: Any
    """With `size` and `shards` it tells a resume whether this is the same data. It is JSON."""
    size: int
    """In bytes."""
    shards: int
    read: Callable[[int], Iterator[Record]]
    """From a shard's number to its records."""


class IdFile(Protocol):
    """A file of token ids that rows are read from in place."""

    path: Path
    index: Path | None
    """A second file that says where its documents end."""
    length: int

    @property
    def parts(self) -> int:
        """Its examples are listed in this many parts."""

    def read(self, start: int, stop: int) -> np.ndarray: ...

    def examples(self, parts: range) -> tuple[np.ndarray, bool]:
        """The borders of the examples in `parts`, and whether the first joins the one before."""

    def has_separator(self, borders: np.ndarray) -> bool: ...


class Records:
    """What a source has found. Making one reads no data."""

    size: int | None = None
    """What the records' sizes add up to, if that is known, for a progress bar."""
    left_out = 0
    """Files beside its own that belong to other splits."""
    warnings: Sequence[str] = ()
    holds_ids = False
    """Its records are Tokens already, and it has `id_files`."""

    def __init__(self, read: Callable[[], Iterator[Record]], files: Sequence[Path]) -> None:
        """`read()` gives all records, in one order. They change only if one of `files` does."""
        self.read, self.files = read, list(files)

    def key(self) -> Any:
        """JSON that changes when the records do. Override it if they are not in files."""
        if not self.files:
            raise LightronError("a source without files must say in `key` when its data changes.")
        return content_digest(self.files)

    def origins(self) -> list[str]:
        """What it reads, however the config spells that."""
        return [str(file if is_url(file) else file.resolve()) for file in self.files]

    def parts(self) -> list[Part]:
        """For a stream. By default there is one shard, which a resume reads from its start."""
        size = sum(file.stat().st_size for file in self.files)
        key = [file.name for file in self.files] or self.key()
        return [Part(key, size, 1, lambda _: self.read())]

    def id_files(self) -> Sequence[IdFile]:
        return ()


class Source(Component):
    """The base of every source."""

    reads: ClassVar[Collection[str]] = ("columns",)
    """The keys of `dataset` that mean something to it, such as `split`. Others are refused."""
    is_chosen_by_name: ClassVar[bool] = True
    """It reads the names that have its own as their prefix or suffix, without `dataset.source`."""
    description: ClassVar[str] = ""
    """Its kind of data, for that refusal."""

    def open(self, reading: Reading) -> Records:
        """Find what the names stand for. Raise LightronError for one that stands for nothing."""
        raise NotImplementedError

    def check_keys(self, reading: Reading) -> None:
        unread = (key for key in _KEYS if key not in self.reads)
        reading.refuse(self.description or f"the source {self.name}", *unread)


SOURCES = Registry("lightron.sources", Source, "source")


def source_for(options: SourceOptions, place: str) -> Source:
    """The one that the config names, or that all names point to, as `x.sqlite` or `sqlite:x` do."""
    choice: PluginChoice | str | None = options.source
    if not choice:
        choice, *others = sorted({_pointed_to(name) for name in options.names} or {DEFAULT_SOURCE})
        if others:
            raise LightronError(
                f"{place}: these names need the sources {choice} and {others[0]}. Give each an "
                "item of `dataset.mixture`."
            )
    source = SOURCES.make(choice, f"{place.removesuffix('.name')}.source")
    source.place = place  # its errors from here on are about the data
    return source


def _pointed_to(name: str) -> str:
    prefix = name.partition(":")[0] if ":" in name else ""
    for word in (prefix, Path(name).suffix.removeprefix(".").lower()):
        if word in SOURCES.installed() and SOURCES.find(word).component.is_chosen_by_name:
            return word
    return DEFAULT_SOURCE
