"""Data that every machine has."""

import sysconfig
from pathlib import Path

from lightron_core.api import LightronError, suggest
from lightron_core.api.data import Part, Reading, Record, Records
from lightron_plugins.sources.names import ByName, InFiles

_NOT_LIBRARY = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


class Builtin(ByName):
    """`builtin:python`: the source of Python's standard library, a file a record."""

    reads = ()
    description = "builtin:python"

    def find(self, name: str, reading: Reading) -> Records:
        if name != self.description:
            raise LightronError(f"there is no {name}. {suggest(name, [self.description])}")
        return _SourceFiles(_library_files())


class _SourceFiles(InFiles):
    def __init__(self, files: list[Path]) -> None:
        super().__init__(lambda: map(_read, files), files)
        self.size = sum(file.stat().st_size for file in files)

    def part_of(self, file: Path, are_few: bool) -> Part:
        return Part(file.name, file.stat().st_size, 1, lambda _: iter([_read(file)]))


def _library_files() -> list[Path]:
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


def _read(file: Path) -> Record:
    text = file.read_text("utf-8", errors="replace")
    return Record(str(file), {"text": text}, len(text))
