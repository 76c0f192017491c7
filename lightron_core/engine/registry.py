"""Finds a component's class by entry point or as `module:Class`, importing nothing else."""

import importlib
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import EntryPoint, distributions, entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar

from lightron_core.config.options import PluginChoice, validate
from lightron_core.engine.component import Component
from lightron_core.errors import LightronError, first_line, suggest
from lightron_core.version import API_VERSION

Kind = TypeVar("Kind", bound=Component)


@dataclass(frozen=True)
class Found(Generic[Kind]):
    component: type[Kind]
    name: str
    package: str


def package_of(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def code_checksum(files: list[Path]) -> str:
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in sorted(files))):08x}"


def fingerprint(component: Component) -> list[Any]:
    """It changes with the component's options, and with the code of its file or package."""
    file = Path(inspect.getfile(type(component)))
    files = list(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    return [component.name, component.options.model_dump(mode="json"), code_checksum(files)]


def _state_of_packages() -> tuple[tuple[str, int], ...]:
    """It changes when a package is installed or removed."""
    places = (place for place in sys.path if any(distributions(path=[place])))
    return tuple((place, Path(place).stat().st_mtime_ns) for place in places)


@lru_cache(maxsize=1)
def _entry_points(state: object) -> Any:
    """Reading them opens a file of each installed package."""
    return entry_points()


def import_object(reference: str) -> Any:
    """The object that `module:name` or `path/file.py:name` refers to.

    A module in the working directory is found too, as under `python -m`.
    """
    source, _, name = reference.rpartition(":")
    path = Path(source if source.endswith(".py") else f"{source.replace('.', '/')}.py")
    try:
        if source.endswith(".py") or path.is_file():
            folder = Path()
            if source.endswith(".py"):
                folder, source = path.parent, path.stem
            if (entry := str(folder.resolve())) not in sys.path:
                sys.path.append(entry)
        module = importlib.import_module(source)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise LightronError(f"importing {source} failed with {cause}") from error
    if path.is_file() and Path(module.__file__ or "").resolve() != path.resolve():
        raise LightronError(f"{path} has the name of the module {module.__file__}. Rename it.")
    if not hasattr(module, name):
        public = [word for word in vars(module) if not word.startswith("_")]
        raise LightronError(f"{source} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


@dataclass(frozen=True)
class Registry(Generic[Kind]):
    """The components of one kind, which packages offer in one group of entry points."""

    group: str
    base: type[Kind]
    noun: str
    """What messages and `lightron plugins` call one of them."""

    def installed(self) -> dict[str, list[EntryPoint]]:
        claims: dict[str, list[EntryPoint]] = {}
        for entry in _entry_points(_state_of_packages()).select(group=self.group):
            claims.setdefault(entry.name, []).append(entry)
        return claims

    def bundled(self) -> dict[str, type[Kind]]:
        return {
            name: self.find(name).component
            for name, [entry, *_] in sorted(self.installed().items())
            if entry.dist and entry.dist.name == "lightron"
        }

    def working(self, warn: Callable[[str], None] = lambda _: None) -> list[Kind]:
        """An instance of each that loads. A broken one must not stop a run that never named it."""
        components = []
        for name in sorted(self.installed()):
            try:
                components.append(self.make(name, f"the {self.noun} {name}"))
            except LightronError as error:
                warn(str(error))
        return components

    def make(self, choice: PluginChoice | str, place: str) -> Kind:
        """An instance with its options checked. `place` is where the config names it."""
        choice = PluginChoice.model_validate(choice) if isinstance(choice, str) else choice
        try:
            found = self.find(choice.name)
        except LightronError as error:
            raise LightronError(f"{place}: {error}") from None
        options = validate(found.component.options_model, choice.options, place)
        return found.component(found.name, place, options)

    def find(self, name: str) -> Found[Kind]:
        if ":" in name:
            package, _, short_name = name.rpartition(":")
            return self._checked(import_object(name), short_name, package)
        claims = self.installed()
        if name not in claims:
            raise LightronError(f"no such {self.noun} is installed. {suggest(name, claims)}")
        if len({entry.value for entry in claims[name]}) > 1:
            rivals = " and ".join(f"{package_of(entry)} ({entry.value})" for entry in claims[name])
            raise LightronError(
                f"the packages {rivals} both claim this name. Uninstall one, or write "
                "`module:Class`."
            )
        entry = claims[name][0]
        try:
            component = entry.load()
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            message = f"the package {package_of(entry)} fails on import: {cause}"
            raise LightronError(message) from error
        return self._checked(component, name, package_of(entry))

    def _checked(self, component: Any, name: str, package: str) -> Found[Kind]:
        if not (isinstance(component, type) and issubclass(component, self.base)):
            raise LightronError(
                f"{package} offers {component!r}, not a subclass of Lightron's "
                f"{self.base.__name__}."
            )
        if component.api_version != API_VERSION:
            raise LightronError(
                f"{package} is written for plugin API {component.api_version}, but this Lightron "
                f"has API {API_VERSION}. Install releases of the two that match."
            )
        return Found(component, name, package)
