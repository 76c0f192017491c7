"""Reads this rank's rows of the coming steps while the present one is computed."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from lightron_core.batches import Row

Rows = list[list[Row]]


class Feed:
    def __init__(
        self, read: Callable[[int], Rows], ahead: int, last_step: int, in_order: bool
    ) -> None:
        """With `in_order`, one thread reads the steps one after another, as a stream needs."""
        self._read, self._ahead, self._last_step = read, ahead, last_step
        threads = 1 if in_order else max(1, ahead)
        self._pool = ThreadPoolExecutor(threads, "lightron-data")
        self._coming: dict[int, Future[Rows]] = {}

    def rows(self, step: int) -> Rows:
        if not self._ahead:
            return self._read(step)
        furthest = min(step + self._ahead, self._last_step)
        for later in (step, *range(step + 1, furthest + 1)):
            if later not in self._coming:
                self._coming[later] = self._pool.submit(self._read, later)
        return self._coming.pop(step).result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
