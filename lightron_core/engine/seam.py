"""A seam: a declared point at which a plugin may change what an object does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from lightron_core.engine.component import Component

T = TypeVar("T")


@dataclass(frozen=True)
class Seam(Generic[T]):
    """Its value is an attribute of the owner, so using it costs nothing, and can be compiled."""

    attribute: str

    def replace(self, owner: object, value: T, by: Component) -> None:
        """It is an error if another plugin has replaced or wrapped it, whose work would be lost."""
        if others := [name for name in self._users(owner) if name != by.name]:
            raise by.error(
                f"replaces `{self.attribute}` of a {type(owner).__name__}, which {others[0]} has "
                "changed already. Keep one of them, or change their order."
            )
        self._fill(owner, value, by)

    def wrap(self, owner: object, wrapper: Callable[..., Any], by: Component) -> None:
        """Calls become `wrapper(inner, *arguments)`. A later plugin's wrapper is further out."""
        self._fill(owner, partial(wrapper, getattr(owner, self.attribute)), by)

    def _fill(self, owner: object, value: object, by: Component) -> None:
        self._users(owner).append(by.name)
        vars(owner)[self.attribute] = value

    def _users(self, owner: object) -> list[str]:
        return vars(owner).setdefault("_seam_users", {}).setdefault(self.attribute, [])
