"""SIGTERM, SIGHUP and Ctrl-C ask the run to save and leave. A second Ctrl-C leaves at once."""

import os
import signal
import threading
import time
from collections.abc import Callable

# One Ctrl-C can arrive twice, from the terminal and from a launcher. No person is this quick.
_ECHO_SECONDS = 0.15


def stop_signals() -> list[int]:
    """Without SIGHUP if that is ignored, as under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


class StopRequest:
    def __init__(self, acknowledge: Callable[[], None]) -> None:
        self.signal = 0
        self._acknowledge = acknowledge
        self._signals = stop_signals()
        # Python's own handlers wait for the main thread, which may be inside a collective.
        arrivals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in self._signals:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._listen, args=[arrivals], daemon=True).start()

    def _listen(self, arrivals: int) -> None:
        first_interrupt = None
        while True:
            [number] = os.read(arrivals, 1)
            if number == signal.SIGINT:
                first_interrupt = first_interrupt or time.monotonic()
                if time.monotonic() - first_interrupt > _ECHO_SECONDS:
                    os._exit(128 + number)
            if number in self._signals and not self.signal:
                self.signal = number
                # Apart, so that a blocked console cannot keep the second signal waiting.
                threading.Thread(target=self._acknowledge, daemon=True).start()
