"""How `doctor` and `auto` time a link."""

import time
from collections.abc import Callable

from torch import Tensor

MESSAGE_BYTES = {"cpu": 8 << 20, "cuda": 256 << 20}


def best_seconds(transfer: Callable[[], object], result: Tensor) -> float:
    """The shortest of a few calls of `transfer`, which writes into `result`."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        transfer()
        result[0].item()  # a GPU's host waits only here
        times.append(time.perf_counter() - started)
    return min(times)
