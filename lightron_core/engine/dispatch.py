"""pluggy's managers for a module of specifications: the hooks, or a set of events."""

import inspect
from collections.abc import Iterable
from typing import Any

import pluggy

from lightron_core.engine.component import Component
from lightron_core.errors import first_line, suggest

event_spec = pluggy.HookspecMarker("lightron_event")
event = pluggy.HookimplMarker("lightron_event")
"""Marks a method that listens to the event of its name."""


def manager_of(specs: Any, implementers: Iterable[object]) -> pluggy.PluginManager:
    """Calls reach the last of `implementers` first."""
    manager = pluggy.PluginManager(specs.spec.project_name)
    manager.add_hookspecs(specs)
    for each in implementers:
        manager.register(each)
    return manager


def specified_in(specs: Any) -> list[str]:
    mark = f"{specs.spec.project_name}_spec"
    return [name for name, value in vars(specs).items() if hasattr(value, mark)]


def marked_methods(component: type, specs: Any) -> dict[str, str]:
    """For each method that has the mark of `specs`, the specification that it implements."""
    mark = f"{specs.spec.project_name}_impl"
    return {
        name: getattr(value, mark).get("specname") or name
        for name, value in inspect.getmembers(component)
        if hasattr(value, mark)
    }


def check_marked_methods(component: Component, specs: Any) -> None:
    """pluggy itself would never call a misspelt one, and say nothing."""
    known, package = specified_in(specs), type(component).__module__
    noun = "event" if specs.spec.project_name.endswith("event") else "hook"
    for name in marked_methods(type(component), specs).values():
        if name not in known:
            raise component.error(f"{package} has an unknown {noun} {name}. {suggest(name, known)}")
    try:
        manager_of(specs, [component])
    except pluggy.PluginValidationError as error:
        cause = str(error).splitlines()[-1] or first_line(error)
        raise component.error(f"{package} has a faulty {noun}: {cause}") from None
