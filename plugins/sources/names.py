"""What the bundled sources share: they take one name at a time, and read them end to end."""

from itertools import chain
from pathlib import Path
from typing import Any

from lightron_core.api import LightronError
from lightron_core.api.data import IdFile, Part, Reading, Records, Source

_FEW_FILES = 64  # up to this many are looked into at the start; more are shards enough themselves


class ByName(Source):
    is_chosen_by_name = False  # `auto` looks at what a name is, so `corpus.saved/` is any folder

    def find(self, name: str, reading: Reading) -> Records:
        raise NotImplementedError

    def open(self, reading: Reading) -> Records:
        return _EndToEnd([self.find(name, reading) for name in reading.options.names])


class InFiles(Records):
    """Records of which each file is a part."""

    def part_of(self, file: Path, are_few: bool) -> Part:
        raise NotImplementedError

    def parts(self, file_count: int = 0) -> list[Part]:
        """`file_count` is that of all names together."""
        are_few = max(file_count, len(self.files)) <= _FEW_FILES
        return [self.part_of(file, are_few) for file in self.files]


class _EndToEnd(Records):
    def __init__(self, found: list[Records]) -> None:
        if len({each.holds_ids for each in found}) > 1:
            raise LightronError(
                "token files and other data must be different sources of a `mixture`."
            )
        files = [file for each in found for file in each.files]
        super().__init__(lambda: chain.from_iterable(each.read() for each in found), files)
        self._found, self.holds_ids = found, found[0].holds_ids
        sizes = [each.size for each in found]
        self.size = None if None in sizes else sum(filter(None, sizes))
        self.left_out = sum(each.left_out for each in found)
        self.warnings = [warning for each in found for warning in each.warnings]

    def key(self) -> Any:
        return [each.key() for each in self._found]

    def origins(self) -> list[str]:
        return [origin for each in self._found for origin in each.origins()]

    def parts(self) -> list[Part]:
        count = len(self.files)
        parts = (e.parts(count) if isinstance(e, InFiles) else e.parts() for e in self._found)
        return list(chain.from_iterable(parts))

    def id_files(self) -> list[IdFile]:
        return [file for each in self._found for file in each.id_files()]
