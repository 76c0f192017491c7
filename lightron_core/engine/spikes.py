"""Recognises a gradient norm that is far above the recent ones."""

from collections import deque
from statistics import median

_WINDOW, _FEWEST = 50, 8


class RecentNorms:
    """Skipped steps count too, so a lasting rise stops being a spike after half the window."""

    def __init__(self, factor: float | None) -> None:
        self._factor = factor
        self.norms: deque[float] = deque(maxlen=_WINDOW)

    def add(self, norm: float) -> bool:
        """Remember a step's norm, and return whether it is a spike."""
        usual = median(self.norms) if len(self.norms) >= _FEWEST else 0.0
        self.norms.append(norm)
        return self._factor is not None and 0 < self._factor * usual < norm
