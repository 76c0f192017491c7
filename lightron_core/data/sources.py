"""From a source's name to its records, and to a key that changes when its content does."""

import glob
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from lightron_core.cache import content_digest, file_stamps
from lightron_core.config.data import SourceOptions
from lightron_core.data.columnar import read_batches
from lightron_core.data.folders import beside_the_ids, by_split, data_files
from lightron_core.data.readers import (
    FORMATS,
    PLAIN_TEXT,
    TOKEN_FILES,
    ReadOptions,
    format_of,
    read_file,
)
from lightron_core.data.records import Columns, Record
from lightron_core.errors import LightronError, ReadError, first_line, nearest_path, suggest
from lightron_core.loading.hub import Hub, is_hub_name
from lightron_core.loading.progress_bars import without_bars
from lightron_core.remote import RemotePath, as_path, is_url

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


@dataclass(frozen=True)
class Found:
    """What one name stands for. Finding it reads no data."""

    name: str
    kind: Literal["files", "token files", "saved", "hub", "builtin"]
    files: list[Path]
    left_out: int = 0
    commit: str = ""
    passed_over: Sequence[Path] = ()
    """Files beside its own that hold another kind of data."""


def _names(options: SourceOptions) -> list[str]:
    return options.name if isinstance(options.name, list) else [str(options.name)]


def _is_on_hub(name: str) -> bool:
    is_file = format_of(Path(name)) in (*FORMATS, *TOKEN_FILES)
    return is_hub_name(name) and not is_file and not Path(f"{name}.idx").exists()


def pin_commits(options: SourceOptions, place: str, hub: Hub) -> None:
    """Have `hub` find the commit of each hub data set in `options`."""
    for name in filter(_is_on_hub, _names(options)):
        try:
            hub.dataset_commit(name, options.revision)
        except LightronError as error:
            raise LightronError(f"{place}: {error} {nearest_path(Path(name))}".strip()) from None


def find_sources(options: SourceOptions, place: str, hub: Hub) -> list[Found]:
    pin_commits(options, place, hub)
    try:
        found = [_find(name, options, hub) for name in _names(options)]
        if len({each.kind == "token files" for each in found}) > 1:
            raise _BadName("token files and other data must be different sources of a `mixture`.")
    except _BadName as error:
        raise LightronError(f"{place}: {error}") from None
    except OSError as error:
        raise LightronError(
            f"{place}: {error.filename} cannot be read: {error.strerror}."
        ) from None
    return found


def reading_of(options: SourceOptions, columns: Columns, packing: str) -> ReadOptions:
    automatic = "file" if packing == "concat" else "line"
    unit = automatic if options.text_unit == "auto" else options.text_unit
    return ReadOptions(columns, unit, options.encoding)


def open_source(
    options: SourceOptions, columns: Columns, packing: str, place: str, hub: Hub
) -> Source:
    reading = reading_of(options, columns, packing)
    sources = [_open(found, options, reading) for found in find_sources(options, place, hub)]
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


def _find(name: str, options: SourceOptions, hub: Hub) -> Found:
    path = as_path(name)
    if name.startswith("builtin:"):
        found = Found(name, "builtin", _builtin_files(name, options))
    elif _is_on_hub(name):
        _refuse(options, "a hub data set", "text_unit", "encoding")
        found = Found(name, "hub", [], commit=hub.dataset_commit(name, options.revision))
    else:
        _refuse(options, "local data", "subset", "revision")
        is_folder = not (is_url(name) and re.search("[*?]", name)) and path.is_dir()
        if is_folder and any(
            (path / each).exists() for each in ("dataset_dict.json", "state.json")
        ):
            found = _saved(path, options)
        else:
            found = _local(name, is_folder, options)
    if found.kind != "token files":
        _refuse(options, "data that is no token file", "token_dtype", "separator_id")
    return found


def _local(name: str, is_folder: bool, options: SourceOptions) -> Found:
    path, others, left_out = as_path(name), list[Path](), 0
    if is_folder:
        wants_tokens = options.token_dtype is not None or options.separator_id is not None
        files, others = data_files(path, wants_tokens)
        files, left_out = _of_split(path, files, options.split)
    else:
        files = _files(path, options.split)
    if (kind := _kind_of(files, options)) == "files":
        return Found(name, kind, files, left_out, passed_over=others)
    masks, offsets = beside_the_ids(files)
    if masks:
        raise _BadName(
            f"{masks[0]} seems to be a mask, and token files have every token learned. To train "
            "without it, name the files of ids alone, as with a glob."
        )
    ids = [file for file in files if file not in offsets]
    return Found(name, kind, ids, left_out, passed_over=[*offsets, *others])


def _kind_of(files: list[Path], options: SourceOptions) -> Literal["files", "token files"]:
    formats = {format_of(file) for file in files}
    if not formats & set(PLAIN_TEXT):
        _refuse(options, "files that are not plain text", "text_unit")
    if not formats & set(TOKEN_FILES):
        return "files"
    _refuse(options, "token files", "columns", "encoding")
    if odd := [file for file in files if file.suffix.lower() not in TOKEN_FILES]:
        raise _BadName(f"token files are read in place, so {odd[0]} must be one too, unpacked.")
    return "token files"


def _open(found: Found, options: SourceOptions, reading: ReadOptions) -> Source:
    files, columns = found.files, reading.columns
    if found.kind == "hub":
        return _hub(found, options, columns)
    if found.kind == "builtin":
        size = sum(file.stat().st_size for file in files)
        return Source(content_digest(files), lambda: map(read_source_file, files), size)
    has_changed = _watched(files)
    if found.kind == "saved" and not is_url(found.name):
        return Source(
            content_digest(files),
            lambda: records_of(found.name, lambda lib: lib.load_from_disk(found.name), columns),
            has_changed=has_changed,
        )
    measurable = all(file.suffix.lower() in FORMATS[:-2] for file in files)
    return Source(
        [content_digest(files), list(map(format_of, files)), reading.text_unit],
        lambda: chain.from_iterable(read_file(file, reading) for file in files),
        sum(file.stat().st_size for file in files) if measurable else None,
        found.left_out,
        has_changed,
    )


def _files(path: Path, split: str | None) -> list[Path]:
    files = _matches(path)
    if split not in (None, "train"):
        raise _BadName(f"`split: {split}` needs a folder or a hub data set, and {path} is neither.")
    # Megatron's pair of files may be named by either, or by what their names begin with.
    files = list(
        dict.fromkeys(
            as_path(re.sub(r"\.idx$", ".bin", str(file))) if file.suffix == ".idx" else file
            for file in files
        )
    )
    for file in files:
        if format_of(file) not in (known := (*FORMATS, *TOKEN_FILES)):
            raise _BadName(f"{file} has none of the extensions {', '.join(known)}.")
    return files


def _matches(pattern: Path) -> list[Path]:
    files: list[Any]
    if isinstance(pattern, RemotePath):
        is_literal = "[" in pattern.url and pattern.is_file()
        files = [pattern] if is_literal else list(pattern.matches())
    elif pattern.exists():
        files = [pattern]
    else:  # the part that exists is taken as it is, brackets and all
        root = next(parent for parent in pattern.parents if parent.exists())
        found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        files = sorted(root / name for name in found if (root / name).is_file())
    if not files and (index := as_path(f"{pattern}.idx")).is_file():
        files = [index]
    if not files:
        raise _BadName(f"there is no file {pattern}. {nearest_path(pattern)}".strip())
    return files


def _of_split(folder: Path, files: list[Path], split: str | None) -> tuple[list[Path], int]:
    """The split's files, and how many others the folder has."""
    if not files:
        raise _BadName(f"the folder {folder} holds no {', '.join(FORMATS)} file.")
    wanted = split or "train"
    splits = by_split(folder, files, wanted)
    if not split and len(splits) == 1:
        return files, 0
    if wanted not in splits:
        raise _BadName(f"no file in {folder} is of the split {wanted!r}. {suggest(wanted, splits)}")
    return splits[wanted], len(files) - len(splits[wanted])


def _builtin_files(name: str, options: SourceOptions) -> list[Path]:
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
    return files


def read_source_file(file: Path) -> Record:
    text = file.read_text("utf-8", errors="replace")
    return Record(str(file), {"text": text}, len(text))


def records_of(name: str, load: Callable[[Any], Any], columns: Columns) -> Iterator[Record]:
    import datasets
    from huggingface_hub.utils import disable_progress_bars

    try:
        with without_bars(datasets.logging), disable_progress_bars():
            batches = load(datasets).with_format("arrow").iter(1024)
        yield from read_batches(name, batches, columns)
    except LightronError:
        raise
    except Exception as error:  # datasets and the hub's client raise many kinds
        raise ReadError(f"{name}: cannot be loaded: {first_line(error)}") from None


def _saved(folder: Path, options: SourceOptions) -> Found:
    _refuse(options, "a saved data set", "text_unit", "encoding")
    split = options.split or "train"
    if (folder / "dataset_dict.json").exists():
        splits = [each.parent.name for each in folder.glob("*/state.json")]
        if split not in splits:
            raise _BadName(f"{folder} has no split {split!r}. {suggest(split, splits)}")
        folder /= split
    elif split != "train":
        raise _BadName(f"{folder} has no splits, so none is called {split!r}.")
    return Found(str(folder), "saved", sorted(folder.glob("data-*.arrow")))


def _hub(found: Found, options: SourceOptions, columns: Columns) -> Source:
    name = found.name
    split = options.split or "train"
    # A few examples are streamed; all of them are safer downloaded first.
    streaming = bool(options.max_samples) and "[" not in split
    how = {"split": split, "revision": found.commit, "streaming": streaming}
    return Source(
        [name, options.subset, split, found.commit],
        lambda: records_of(
            name, lambda lib: lib.load_dataset(name, options.subset, **how), columns
        ),
    )
