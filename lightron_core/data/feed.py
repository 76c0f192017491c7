"""Reads this rank's rows of the coming steps while the present one is computed."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from lightron_core.batches import Row

Rows = list[list[Row]]


class Feed:
    def __init__(self, read: Callable[[int], Rows], workers: int, last_step: int) -> None:
        self._read, self._workers, self._last_step = read, workers, last_step
        self._pool = ThreadPoolExecutor(workers or 1, "lightron-data")
        self._ahead: dict[int, Future[Rows]] = {}

    def rows(self, step: int) -> Iterator[list[Row]]:
        ready = self._ahead.pop(step, None)
        for later in range(step + 1, min(step + self._workers, self._last_step) + 1):
            if later not in self._ahead:
                self._ahead[later] = self._pool.submit(self._read, later)
        yield from ready.result() if ready else self._read(step)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
