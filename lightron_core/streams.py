"""Standard output and error that cannot end or hold up training."""

import io
import os
import queue
import sys
import threading
from contextlib import suppress
from typing import Any

_PATIENCE_SECONDS = 2.0


class _Lossy(io.RawIOBase):
    """Drops what cannot be written: to a closed pipe, a full disk, or a reader that has stalled."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._idle = threading.Event()
        self._idle.set()
        self._lock = threading.Lock()
        threading.Thread(target=self._drain, name="lightron-output", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with self._lock:
            if self._idle.is_set():
                self._idle.clear()
                self._pending.put(bytes(data))
                self._idle.wait(_PATIENCE_SECONDS)
        return len(data)

    def _drain(self) -> None:
        while True:
            data = self._pending.get()
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
            self._idle.set()


def protect_streams() -> None:
    """For a process that is Lightron's own. Streams that Python code replaced stay."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream = getattr(sys, name)
        if stream is None:  # or the next file to be opened would get this descriptor
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            os.set_inheritable(descriptor, True)
        if stream is getattr(sys, f"__{name}__"):
            encoding = stream.encoding if stream else "utf-8"
            lossy: Any = _Lossy(descriptor)
            setattr(sys, name, io.TextIOWrapper(lossy, encoding, "backslashreplace", None, True))
