"""The default source, which hands each name to the bundled source that reads it."""

from pathlib import Path

from lightron_core.api import as_path
from lightron_core.api.data import Reading, Records, is_hub_name
from lightron_plugins.sources.builtin import Builtin
from lightron_plugins.sources.files import Files, is_folder
from lightron_plugins.sources.hugging_face import HubSets, SavedSets
from lightron_plugins.sources.names import ByName
from lightron_plugins.sources.readers import FORMATS, TOKEN_FILES, format_of


class Auto(ByName):
    """`files`, `saved`, `hub` or `builtin`, by what each name is."""

    reads = (*Files.reads, *HubSets.reads)

    def find(self, name: str, reading: Reading) -> Records:
        source = _kind_of(name)(self.name, self.place, None)
        source.check_keys(reading)
        return source.find(name, reading)


def _kind_of(name: str) -> type[ByName]:
    if name.startswith("builtin:"):
        return Builtin
    is_file = format_of(Path(name)) in (*FORMATS, *TOKEN_FILES) or Path(f"{name}.idx").exists()
    if is_hub_name(name) and not is_file:
        return HubSets
    marks = (as_path(name) / each for each in ("dataset_dict.json", "state.json"))
    return SavedSets if is_folder(name) and any(mark.exists() for mark in marks) else Files
