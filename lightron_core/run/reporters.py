"""What a reporter is, and how events reach it without its failure stopping training."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from lightron_core.config.options import PluginChoice
from lightron_core.engine.component import Component
from lightron_core.engine.dispatch import check_marked_methods, manager_of
from lightron_core.engine.registry import Registry
from lightron_core.errors import LightronError, first_line
from lightron_core.run import report_events

_PATIENCE_SECONDS = 30


class Reporter(Component):
    """The base of every reporter. Making one only checks its options; work begins with an event."""

    in_background: ClassVar[bool] = False
    """Its events come on a thread of its own, so a slow server does not hold training up."""


REPORTERS = Registry("lightron.reporters", Reporter, "reporter")


def make_reporters(choices: Sequence[PluginChoice]) -> list[Reporter]:
    reporters = [REPORTERS.make(choice, f"logging.{choice.name}") for choice in choices]
    for reporter in reporters:
        check_marked_methods(reporter, report_events)
        if [each.name for each in reporters].count(reporter.name) > 1:
            raise reporter.error("is listed twice. Keep one.")
    return reporters


class Delivery:
    """Hands events to one reporter. After a failure it warns, and hands it no more.

    Only a LightronError in the foreground ends the run, since that is a mistake in the config.
    """

    def __init__(self, reporter: Reporter, warn: Callable[[str], None]) -> None:
        self._reporter, self._warn = reporter, warn
        self._events = manager_of(report_events, [reporter]).hook
        self._has_started = self._has_failed = False
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drain, daemon=True)
        if reporter.in_background:
            self._thread.start()

    def send(self, name: str, **arguments: Any) -> None:
        self._has_started |= name == "run_started"
        if name == "run_ended" and not self._has_started:  # the launch was refused before that
            return
        if self._reporter.in_background:
            self._queue.put((name, arguments))
        else:
            self._call(name, arguments)

    def close(self) -> None:
        if self._reporter.in_background:
            self._queue.put(None)
            self._thread.join(_PATIENCE_SECONDS)
            if self._thread.is_alive():
                self._warn(f"{self._reporter.name} has not finished; metrics.jsonl has every step")

    def _drain(self) -> None:
        for name, arguments in iter(self._queue.get, None):
            self._call(name, arguments)

    def _call(self, name: str, arguments: dict[str, Any]) -> None:
        try:
            if not self._has_failed:
                getattr(self._events, name)(**arguments)
        except Exception as error:
            if isinstance(error, LightronError) and not self._reporter.in_background:
                raise
            self._has_failed = True
            cause = first_line(error)
            self._warn(f"{self._reporter.name} failed, and training goes on without it: {cause}")
