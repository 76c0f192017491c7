"""Data in files: one, a glob or a folder, here or at a URL."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightron_core.api import (
    LightronError,
    RemotePath,
    as_path,
    counted,
    is_url,
    nearest_path,
    suggest,
)
from lightron_core.api.data import (
    Part,
    Reading,
    Record,
    Records,
)
from lightron_plugins.sources.blocks import part_of_ids, part_of_records
from lightron_plugins.sources.folders import beside_the_ids, by_split, data_files
from lightron_plugins.sources.names import ByName, InFiles
from lightron_plugins.sources.readers import (
    FORMATS,
    PLAIN_TEXT,
    TOKEN_FILES,
    ReadOptions,
    format_of,
    read_file,
)
from lightron_plugins.sources.token_files import TokenFile


class Files(ByName):
    """Text, JSON, CSV, Parquet, Arrow and WebDataset files, or files of token ids."""

    reads = "split", "columns", "text_unit", "encoding", "token_dtype", "separator_id"
    description = "local data"

    def find(self, name: str, reading: Reading) -> Records:
        options, path = reading.options, as_path(name)
        others, left_out = list[Path](), 0
        if is_folder(name):
            wants_tokens = options.token_dtype is not None or options.separator_id is not None
            files, others = data_files(path, wants_tokens)
            files, left_out = _of_split(path, files, options.split)
        else:
            files = _files(path, options.split)
        formats = {format_of(file) for file in files}
        if not formats & set(PLAIN_TEXT):
            reading.refuse("files that are not plain text", "text_unit")
        found: Records
        if formats & set(TOKEN_FILES):
            found = _IdFiles(files, reading)
            others = [*(file for file in files if file not in found.files), *others]
        else:
            reading.refuse("data that is no token file", "token_dtype", "separator_id")
            found = FileRecords(files, reading)
        found.left_out = left_out
        if others:
            found.warnings = [
                f"{name} is read without {counted(len(others), 'file')} of another kind, such as "
                f"{others[0].name}"
            ]
        return found


def is_folder(name: str) -> bool:
    return not (is_url(name) and re.search("[*?]", name)) and as_path(name).is_dir()


class FileRecords(InFiles):
    def __init__(self, files: list[Path], reading: Reading) -> None:
        options = reading.options
        automatic = "file" if reading.packing == "concat" else "line"
        unit = automatic if options.text_unit == "auto" else options.text_unit
        self._how = how = ReadOptions(reading.form, unit, options.encoding)
        super().__init__(lambda: (r for f in files for r in _of_file(f, read_file(f, how))), files)
        if all(file.suffix.lower() in FORMATS[:-2] for file in files):
            self.size = sum(file.stat().st_size for file in files)

    def key(self) -> Any:
        return [super().key(), list(map(format_of, self.files)), self._how.text_unit]

    def part_of(self, file: Path, are_few: bool) -> Part:
        part = part_of_records(file, self._how, are_few)
        return part._replace(read=lambda shard: _of_file(file, part.read(shard)))


def _of_file(file: Path, records: Iterator[Record]) -> Iterator[Record]:
    return (record._replace(file=file) for record in records)


class _IdFiles(InFiles):
    holds_ids = True

    def __init__(self, files: list[Path], reading: Reading) -> None:
        reading.refuse("token files", "columns", "encoding")
        if odd := [file for file in files if file.suffix.lower() not in TOKEN_FILES]:
            raise LightronError(
                f"token files are read in place, so {odd[0]} must be one too, unpacked."
            )
        masks, offsets = beside_the_ids(files)
        if masks:
            raise LightronError(
                f"{masks[0]} seems to be a mask, and token files have every token learned. To "
                "train without it, name the files of ids alone, as with a glob."
            )
        super().__init__(self._in_order, [file for file in files if file not in offsets])
        self._reading = reading

    def id_files(self) -> list[TokenFile]:
        return [TokenFile(f, self._reading.options, self._reading.vocab_size) for f in self.files]

    def part_of(self, file: Path, are_few: bool) -> Part:
        return part_of_ids(file, self._reading)

    def _in_order(self) -> Iterator[Record]:
        return (r for part in self.parts() for n in range(part.shards) for r in part.read(n))


def _files(path: Path, split: str | None) -> list[Path]:
    files = _matches(path)
    if split not in (None, "train"):
        raise LightronError(
            f"`split: {split}` needs a folder or a hub data set, and {path} is neither."
        )
    # Megatron's pair of files may be named by either, or by what their names begin with.
    files = list(
        dict.fromkeys(
            as_path(re.sub(r"\.idx$", ".bin", str(file))) if file.suffix == ".idx" else file
            for file in files
        )
    )
    for file in files:
        if format_of(file) not in (known := (*FORMATS, *TOKEN_FILES)):
            raise LightronError(f"{file} has none of the extensions {', '.join(known)}.")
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
        raise LightronError(f"there is no file {pattern}. {nearest_path(pattern)}".strip())
    return files


def _of_split(folder: Path, files: list[Path], split: str | None) -> tuple[list[Path], int]:
    """The split's files, and how many others the folder has."""
    if not files:
        raise LightronError(f"the folder {folder} holds no {', '.join(FORMATS)} file.")
    wanted = split or "train"
    splits = by_split(folder, files, wanted)
    if not split and len(splits) == 1:
        return files, 0
    if wanted not in splits:
        raise LightronError(
            f"no file in {folder} is of the split {wanted!r}. {suggest(wanted, splits)}"
        )
    return splits[wanted], len(files) - len(splits[wanted])
