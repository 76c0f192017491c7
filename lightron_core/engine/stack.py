"""The plugins that a config names: loaded, checked against each other, and ready to be called."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import pluggy

from lightron_core.config.options import PluginChoice
from lightron_core.engine import defaults, events, hookspecs
from lightron_core.engine.component import Component
from lightron_core.engine.dispatch import (
    check_marked_methods,
    manager_of,
    marked_methods,
    specified_in,
)
from lightron_core.engine.plugin import Plugin, Trait
from lightron_core.engine.registry import Registry
from lightron_core.errors import LightronError
from lightron_core.released import CallbackLists, ReleasedStack

PLUGINS = Registry("lightron.plugins", Plugin, "plugin")


class Stack(ReleasedStack):
    def __init__(self, choices: Sequence[PluginChoice], *stand_ins: Plugin) -> None:
        """`stand_ins` are a tool's own plugins. They come after the config's."""
        self.plugins = [instantiate(index, choice) for index, choice in enumerate(choices)]
        self._choices = dict(zip(self.plugins, choices, strict=True))
        _check_company(self.plugins)
        _check_order(self.plugins)
        # pluggy calls what was registered last first, so each direction needs a manager.
        everyone = [*self.plugins, *stand_ins]
        in_order, in_reverse = _hooks(everyone[::-1]), _hooks(everyone)
        self.build_mesh = in_order.build_mesh
        self.wrap_model = in_order.wrap_model
        self.shard_batch = in_reverse.shard_batch
        self._everyone = everyone
        self.communicate = in_order.communicate
        self.schedule_step = in_reverse.schedule_step
        self._listeners = manager_of(events, [*everyone[::-1], CallbackLists()])
        self.events = self._listeners.hook

        schedulers = _answerers(self.schedule_step)[:-1]
        if len(schedulers) > 1:
            first, second = (hook.plugin for hook in schedulers[:2])
            raise first.error(f"replaces the schedule, and so does {second.name}. Keep one.")

    def listen(self, listener: object) -> None:
        """Have the events reach the methods of `listener` that are marked with `@event`."""
        self._listeners.register(listener)

    def around_each_wrap(self, context: Callable[[str], AbstractContextManager[None]]) -> None:
        """Run each plugin's `wrap_model` within `context(its name)`."""

        def within(hook: Any, wrap: Callable[..., object], *arguments: object) -> None:
            with context(hook.plugin.name):
                wrap(*arguments)

        for hook in _answerers(self.wrap_model):
            hook.function = partial(within, hook, hook.function)

    def shard_batch_without(self, left_out: Container[Component]) -> Any:
        return _hooks(each for each in self._everyone if each not in left_out).shard_batch

    def transports_after(self, plugin: Component) -> list[Any]:
        transports = _answerers(self.communicate)
        return transports[[hook.plugin for hook in transports].index(plugin) + 1 :]

    def choices(self, keep: Callable[[Plugin], bool]) -> list[Any]:
        """Some of the plugins, as the items of a config's `plugins`."""
        return [choice.model_dump() for plugin, choice in self._choices.items() if keep(plugin)]

    def model_changes(self) -> dict[str, Any]:
        """All options of the plugins that are part of what is computed, by name."""
        return {
            choice.name: plugin.options.model_dump(mode="json")
            for plugin, choice in self._choices.items()
            if changes_model(plugin)
        }

    @property
    def may_edit_gradients(self) -> bool:
        """Whether a plugin acts between a step's passes, for more than to watch them."""
        wrappers = [hook for hook in self.schedule_step.get_hookimpls() if hook.wrapper]
        acting = (hook.plugin for hook in wrappers + self.events.after_backward.get_hookimpls())
        return any(isinstance(p, Plugin) and Trait.ONLY_WATCHES not in p.does for p in acting)

    @property
    def allows_deferred_loss(self) -> bool:
        scheduling = (hook.plugin for hook in self.schedule_step.get_hookimpls())
        return all(each.allows_deferred_loss for each in scheduling if isinstance(each, Plugin))

    @property
    def offloads_optimizer(self) -> bool:
        return any(Trait.OFFLOADS_OPTIMIZER in plugin.does for plugin in self.plugins)

    @property
    def inexact(self) -> list[str]:
        return [plugin.name for plugin in self.plugins if plugin.inexact]


def changes_model(plugin: Plugin) -> bool:
    return Trait.CHANGES_MODEL in plugin.does


def _answerers(hook: pluggy.HookCaller) -> list[Any]:
    """The implementations that are no wrappers, in calling order."""
    return [each for each in reversed(hook.get_hookimpls()) if not each.wrapper]


def _hooks(plugins: Iterable[Plugin]) -> Any:
    return manager_of(hookspecs, [defaults, *plugins]).hook


def instantiate(index: int, choice: PluginChoice) -> Plugin:
    plugin = PLUGINS.make(choice, f"plugins[{index}] {choice.name}")
    check_marked_methods(plugin, hookspecs)
    check_marked_methods(plugin, events)
    marked = hooks_of(type(plugin))
    for name in specified_in(hookspecs):
        if hasattr(plugin, name) and name not in marked:
            raise plugin.error(f"{type(plugin).__module__} defines {name} without @hookimpl.")
    return plugin


def hooks_of(plugin: type[Plugin]) -> list[str]:
    return list(marked_methods(plugin, hookspecs))


def _check_company(plugins: list[Plugin]) -> None:
    for plugin in reversed(plugins):
        for other in plugins:
            if other is plugin:
                continue
            if other.name == plugin.name:
                raise plugin.error("is listed twice. Keep one.")
            if clash := sorted(set(plugin.excludes) & set(other.does)):
                raise plugin.error(f"cannot join {other.name}, which {clash[0]}. Keep one of them.")


def _reasons_to_follow(plugin: Plugin, other: Plugin) -> list[str]:
    return [] if other is plugin else sorted(set(plugin.follows) & set(other.does))


def working_order(plugins: list[Plugin]) -> list[Plugin]:
    """The order nearest to the given one in which each plugin follows what it must."""
    sorter = TopologicalSorter(
        {p: [o for o in plugins if _reasons_to_follow(p, o)] for p in plugins}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        names = " and ".join(plugin.name for plugin in error.args[1][:-1])
        raise LightronError(f"plugins: {names} must each follow the other. Keep one.") from None
    order: list[Plugin] = []
    ready: list[Plugin] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=plugins.index)
        order.append(ready.pop(0))
        sorter.done(order[-1])
    return order


def _check_order(plugins: list[Plugin]) -> None:
    for index, plugin in enumerate(plugins):
        for later in plugins[index + 1 :]:
            if reasons := _reasons_to_follow(plugin, later):
                order = ", ".join(each.name for each in working_order(plugins))
                raise plugin.error(
                    f"must come after {later.name}, which {reasons[0]}. Use the order [{order}]."
                )
