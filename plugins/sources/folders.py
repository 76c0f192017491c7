"""The data files in a folder, and which of them belong to a split."""

import re
from pathlib import Path

from lightron_plugins.sources.readers import FORMATS, TOKEN_FILES, format_of

_SPLITS = ("train", "validation", "valid", "val", "dev", "test", "eval", "holdout", "heldout")
_LONG_NAMES = {"training": "train", "testing": "test", "evaluation": "eval"}
_NOT_DATA = re.compile(r"(readme|license|licence|dataset_infos?)\..*", re.IGNORECASE)
_ABOUT_TOKENS = re.compile(
    r"(.*[._-])?(meta(data)?|manifest|index|info|stats|statistics|config|tokenizer|vocab|merges"
    r"|tokens_map|added_tokens)\.(json|txt)",
    re.IGNORECASE,
)
_MASKS = {"mask", "masks", "labels"}
_OFFSETS = {"offsets", "lengths", "lens", "sizes", "idx", "index", "indices", "boundaries"}


def data_files(folder: Path, wants_tokens: bool) -> tuple[list[Path], list[Path]]:
    """The files to read, and those of the other kind: token files, or files of records."""
    files = sorted(
        file
        for file in folder.rglob("*")
        if format_of(file) in (*FORMATS, *TOKEN_FILES) and not _NOT_DATA.fullmatch(file.name)
        if file.is_file() and not any(part[0] in "._" for part in file.relative_to(folder).parts)
    )
    tokens = [file for file in files if format_of(file) in TOKEN_FILES]
    records = [file for file in files if format_of(file) in FORMATS]
    records = _shards_or_others(records)
    stems = {_stem(file) for file in tokens}
    data = [
        file
        for file in records
        if not _ABOUT_TOKENS.fullmatch(file.name)
        if not (format_of(file) == ".csv" and _stem(file) in stems)  # Dolma's tables of offsets
    ]
    return (tokens, data) if tokens and (wants_tokens or not data) else (records, tokens)


def _shards_or_others(files: list[Path]) -> list[Path]:
    """Beside other data a tar file is an archive of it, unless img2dataset has written both."""
    shards = [file for file in files if format_of(file) == ".tar"]
    tables = {_stem(file) for file in files if format_of(file) == ".parquet"}
    if shards and tables == set(map(_stem, shards)):
        return shards
    return [file for file in files if format_of(file) != ".tar"] or shards


def _stem(file: Path) -> str:
    return str(file).lower().rpartition(format_of(file))[0]


def beside_the_ids(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Of token files: those that by their names hold masks, and those that hold offsets."""
    words = {file: set(re.findall("[a-z]+", file.name.lower())) for file in files}
    masks, offsets = ([f for f in files if words[f] & kind] for kind in (_MASKS, _OFFSETS))
    return (masks, offsets) if len({*masks, *offsets}) < len(files) else ([], [])


def _marks(relative: Path) -> set[str]:
    """Where a split's name would stand: in a folder's name, or at either end of the file's."""
    stem = relative.name.lower().rpartition(format_of(relative))[0]
    words = re.findall("[a-z]+", re.sub(r"\d+-of-\d+.*", "", stem))
    marks = {*words[:1], *words[-1:], *(folder.lower() for folder in relative.parts[:-1])}
    return marks | {_LONG_NAMES[mark] for mark in marks if mark in _LONG_NAMES}


def by_split(folder: Path, files: list[Path], requested: str) -> dict[str, list[Path]]:
    """The files of each split that has any. Those of no split train, unless others say `train`."""
    marks = {file: _marks(file.relative_to(folder)) for file in files}
    names = *_SPLITS, requested
    splits = {name: [f for f in files if name.lower() in marks[f]] for name in names}
    held_out = {file for name in _SPLITS[1:] for file in splits[name]}
    if not (held_out and splits["train"]):
        splits["train"] = [file for file in files if file not in held_out]
    return {name: members for name, members in splits.items() if members}
