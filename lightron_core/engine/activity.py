"""What a rank is doing. The step writes it, and the watchdog reads it from its own thread."""

from collections.abc import Callable
from dataclasses import dataclass

from lightron_core.engine.group import Handle, Request


@dataclass
class Activity:
    progress: int = 0
    """It rises with each pass and each collective."""
    waiting_in: Request | None = None
    awaits_device: bool = False
    """A GPU's host does not wait in a stuck collective, but at whatever it next asks of the GPU."""
    last_started: str = ""
    stop_reason: str | None = None

    def follow(self, request: Request, start: Callable[[], Handle]) -> Handle:
        """Start a request, and note when this rank waits for it."""
        self.waiting_in = request
        self.last_started = request.describe()
        self.progress += 1
        handle = start()
        self.waiting_in = None

        def finish() -> None:
            self.waiting_in = request
            handle.wait()
            self.waiting_in = None
            self.progress += 1

        return Handle(finish)
