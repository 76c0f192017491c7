"""What all kinds of component have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lightron_core.config.options import Options
from lightron_core.errors import LightronError


class Component:
    """A class that a config names, with typed options."""

    api_version: ClassVar[int] = 1
    """The `lightron_core.API_VERSION` that it was written against."""
    options_model: ClassVar[type[Options]] = Options
    test_options: ClassVar[Mapping[str, Any] | None] = {}
    """Its options as the companion in another's conformance check. With None it is none."""

    def __init__(self, name: str, place: str, options: Any) -> None:
        self.name = name
        self.place = place
        self.options = options

    def error(self, message: str) -> LightronError:
        """An error to raise, which names its place in the config."""
        return LightronError(f"{self.place}: {message}")
