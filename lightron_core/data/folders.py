"""The data files in a folder, and which of them belong to a split."""

import re
from pathlib import Path

from lightron_core.data.readers import FORMATS, TOKEN_FILES, format_of

_SPLITS = ("train", "validation", "valid", "val", "dev", "test", "eval", "holdout", "heldout")
_LONG_NAMES = {"training": "train", "testing": "test", "evaluation": "eval"}
_NOT_DATA = re.compile(r"(readme|license|licence|dataset_infos?)\..*", re.IGNORECASE)


def data_files(folder: Path) -> list[Path]:
    """Token files count only in a folder without others."""
    files = sorted(
        file
        for file in folder.rglob("*")
        if format_of(file) in (*FORMATS, *TOKEN_FILES) and not _NOT_DATA.fullmatch(file.name)
        if file.is_file() and not any(part[0] in "._" for part in file.relative_to(folder).parts)
    )
    return [file for file in files if format_of(file) in FORMATS] or files


def _marks(relative: Path) -> set[str]:
    """Where a split's name would stand: in a folder's name, or at either end of the file's."""
    stem = relative.name.lower().rpartition(format_of(relative))[0]
    words = re.findall("[a-z]+", re.sub(r"\d+-of-\d+.*", "", stem))
    marks = {*words[:1], *words[-1:], *(folder.lower() for folder in relative.parts[:-1])}
    return marks | {_LONG_NAMES[mark] for mark in marks if mark in _LONG_NAMES}


def by_split(folder: Path, files: list[Path], asked: str) -> dict[str, list[Path]]:
    """The files of each split that has any. Those of no split train, unless others say `train`."""
    marks = {file: _marks(file.relative_to(folder)) for file in files}
    splits = {name: [f for f in files if name.lower() in marks[f]] for name in (*_SPLITS, asked)}
    held_out = {file for name in _SPLITS[1:] for file in splits[name]}
    if not (held_out and splits["train"]):
        splits["train"] = [file for file in files if file not in held_out]
    return {name: members for name, members in splits.items() if members}
