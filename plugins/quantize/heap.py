"""On a CPU, gives the heap's holes back to the system.

glibc often cannot use an aligned block again once it is free, so a pass leaves holes behind in
each layer. Beside a quantised model they would take as much memory as its weights.
"""

import ctypes
import platform

_EVERY = 64  # matrices, or about nine layers. The pages that are used again must then be faulted in


class HeapTrimmer:
    def __init__(self) -> None:
        self._count = 0
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    def note_matrix(self) -> None:
        self._count += 1
        if self._libc and self._count % _EVERY == 0:
            self._libc.malloc_trim(0)
