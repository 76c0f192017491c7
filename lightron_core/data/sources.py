"""From a source's name to its records, and to a key that changes when its content does."""

import glob
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from lightron_core.cache import content_digest, file_stamps
from lightron_core.config.data import SourceOptions
from lightron_core.data.columnar import read_batches
from lightron_core.data.folders import by_split, data_files
from lightron_core.data.readers import (
    FORMATS,
    PLAIN_TEXT,
    Reading,
    format_of,
    read_file,
)
from lightron_core.data.records import Columns, Record
from lightron_core.errors import LightronError, first_line, nearest_path, suggest
from lightron_core.loading.hub import Hub, is_hub_name

_NOT_LIBRARY = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


@dataclass(frozen=True)
class Source:
    key: Any
    records: Callable[[], Iterator[Record]]
    size: int | None = None
    """What the records' `progress` adds up to, if that is known."""
    left_out: int = 0
    """Files in its folder that belong to other splits."""
    has_changed: Callable[[], bool] = lambda: False
    """Whether its files were written to after `key` was made."""


def _watched(files: list[Path]) -> Callable[[], bool]:
    before = file_stamps(files)
    return lambda: file_stamps(files) != before


def _names(options: SourceOptions) -> list[str]:
    return options.name if isinstance(options.name, list) else [str(options.name)]


def _is_on_hub(name: str) -> bool:
    return is_hub_name(name) and format_of(Path(name)) not in FORMATS


def pin_commits(options: SourceOptions, place: str, hub: Hub) -> None:
    """Have `hub` find the commit of each hub data set in `options`."""
    for name in filter(_is_on_hub, _names(options)):
        try:
            hub.dataset_commit(name, options.revision)
        except LightronError as error:
            raise LightronError(f"{place}: {error} {nearest_path(Path(name))}".strip()) from None


def open_source(
    options: SourceOptions, columns: Columns, packing: str, place: str, hub: Hub
) -> Source:
    pin_commits(options, place, hub)
    try:
        sources = [_open(name, options, columns, packing, hub) for name in _names(options)]
    except _BadName as error:
        raise LightronError(f"{place}: {error}") from None
    sizes = [source.size for source in sources]
    return Source(
        [source.key for source in sources],
        lambda: chain.from_iterable(source.records() for source in sources),
        None if None in sizes else sum(filter(None, sizes)),
        sum(source.left_out for source in sources),
        lambda: any(source.has_changed() for source in sources),
    )


class _BadName(Exception):
    pass


def _refuse(options: SourceOptions, what: str, *keys: str) -> None:
    for key in keys:
        if getattr(options, key) not in (None, "auto", {}):
            raise _BadName(f"`{key}` has no meaning for {what}.")


def _open(name: str, options: SourceOptions, columns: Columns, packing: str, hub: Hub) -> Source:
    path = Path(name).expanduser()
    if name.startswith("builtin:"):
        return _builtin(name, options)
    if _is_on_hub(name):
        return _hub(name, options, columns, hub.dataset_commit(name, options.revision))
    _refuse(options, "local data", "subset", "revision")
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return _saved(path, options, columns)
    files, left_out = (_of_split if path.is_dir() else _files)(path, options.split)
    formats = [format_of(file) for file in files]
    if not set(PLAIN_TEXT) & set(formats):
        _refuse(options, "files that are not plain text", "text_unit")
    automatic = "file" if packing == "concat" else "line"
    unit = automatic if options.text_unit == "auto" else options.text_unit
    reading = Reading(columns, unit, options.encoding)
    measurable = all(f.suffix.lower() in FORMATS[:-2] for f in files)
    has_changed = _watched(files)
    return Source(
        [content_digest(files), formats, unit],
        lambda: chain.from_iterable(read_file(file, reading) for file in files),
        sum(file.stat().st_size for file in files) if measurable else None,
        left_out,
        has_changed,
    )


def _files(path: Path, split: str | None) -> tuple[list[Path], int]:
    files = [path] if path.exists() else _matches(path)
    if split not in (None, "train"):
        raise _BadName(f"`split: {split}` needs a folder or a hub data set, and {path} is neither.")
    for file in files:
        if format_of(file) not in FORMATS:
            raise _BadName(f"{file} has none of the extensions {', '.join(FORMATS)}.")
    return files, 0


def _matches(pattern: Path) -> list[Path]:
    # The part that exists is taken as it is, brackets and all.
    root = next(parent for parent in pattern.parents if parent.exists())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if files := sorted(root / name for name in found if (root / name).is_file()):
        return files
    raise _BadName(f"there is no file {pattern}. {nearest_path(pattern)}".strip())


def _of_split(folder: Path, split: str | None) -> tuple[list[Path], int]:
    """The split's files, and how many others the folder has."""
    if not (files := data_files(folder)):
        raise _BadName(f"the folder {folder} holds no {', '.join(FORMATS)} file.")
    wanted = split or "train"
    splits = by_split(folder, files, wanted)
    if not split and len(splits) == 1:
        return files, 0
    if wanted not in splits:
        raise _BadName(f"no file in {folder} is of the split {wanted!r}. {suggest(wanted, splits)}")
    return splits[wanted], len(files) - len(splits[wanted])


def _builtin(name: str, options: SourceOptions) -> Source:
    if name != "builtin:python":
        raise _BadName(f"there is no {name}. {suggest(name, ['builtin:python'])}")
    _refuse(options, name, "subset", "revision", "split", "columns", "text_unit", "encoding")
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    pending = [root]
    while pending:
        for entry in sorted(pending.pop(0).iterdir()):
            if entry.is_dir() and entry.name not in _NOT_LIBRARY and entry.name.isidentifier():
                pending.append(entry)
            elif entry.suffix == ".py" and not entry.name.startswith("_sysconfigdata"):
                files.append(entry)

    def records() -> Iterator[Record]:
        for file in files:
            text = file.read_text("utf-8", errors="replace")
            yield Record(str(file), {"text": text}, len(text))

    return Source(content_digest(files), records, sum(file.stat().st_size for file in files))


def _records_of(name: str, load: Callable[[Any], Any], columns: Columns) -> Iterator[Record]:
    import datasets

    try:
        batches = load(datasets).with_format("arrow").iter(1024)
        yield from read_batches(name, batches, columns)
    except LightronError:
        raise
    except Exception as error:  # datasets and the hub's client raise many kinds
        raise LightronError(f"{name}: cannot be loaded: {first_line(error)}") from None


def _saved(folder: Path, options: SourceOptions, columns: Columns) -> Source:
    _refuse(options, "a saved data set", "text_unit", "encoding")
    split = options.split or "train"
    if (folder / "dataset_dict.json").exists():
        splits = [each.name for each in folder.iterdir() if each.is_dir()]
        if split not in splits:
            raise _BadName(f"{folder} has no split {split!r}. {suggest(split, splits)}")
        folder /= split
    elif split != "train":
        raise _BadName(f"{folder} has no splits, so none is called {split!r}.")
    has_changed = _watched(files := sorted(folder.glob("data-*.arrow")))
    return Source(
        content_digest(files),
        lambda: _records_of(str(folder), lambda lib: lib.load_from_disk(str(folder)), columns),
        has_changed=has_changed,
    )


def _hub(name: str, options: SourceOptions, columns: Columns, commit: str) -> Source:
    _refuse(options, "a hub data set", "text_unit", "encoding")
    split = options.split or "train"
    # A few examples are streamed; all of them are safer downloaded first.
    how = {
        "split": split,
        "revision": commit,
        "streaming": bool(options.max_samples) and "[" not in split,
    }
    return Source(
        [name, options.subset, split, commit],
        lambda: _records_of(
            name, lambda lib: lib.load_dataset(name, options.subset, **how), columns
        ),
    )
