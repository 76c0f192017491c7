"""Two sides of a race in one process, which take turns."""

import time
from collections.abc import Callable
from statistics import median

HEADER = "| race | in | Lightron | the other | ratio |\n| --- | --- | --- | --- | --- |"
Side = Callable[[], float]
"""Runs a turn, and returns the work that it has done."""


def report(title: str, unit: str, ours: Side, theirs: Side, turns: int) -> None:
    """The ratio is the median over the turns after the first, with its range."""

    def rate(side: Side) -> float:
        started = time.perf_counter()
        return side() / (time.perf_counter() - started)

    rates = [(rate(ours), rate(theirs)) for _ in range(turns + 1)][1:]
    ratios = [a / b for a, b in rates]
    first, second = map(median, zip(*rates, strict=True))
    spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {title} | {unit} | {first:,.1f} | {second:,.1f} | {spread} |", flush=True)
