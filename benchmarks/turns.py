"""Two sides of a race in one process, which take turns."""

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import transformers

_HEADER = "| race | in | Lightron | the other | ratio |\n| --- | --- | --- | --- | --- |"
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


def main(about: str, races: Mapping[str, Callable[[Path, str, int], None]], turns: int) -> None:
    """A race takes a scratch folder, the precision and the number of turns."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("races", nargs="*", help=f"among {', '.join(races)}; by default all")
    parser.add_argument("--turns", type=int, default=turns)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()
    if unknown := set(arguments.races) - set(races):
        parser.error(f"there is no race {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(_HEADER)
    for name in arguments.races or races:
        with tempfile.TemporaryDirectory() as folder:
            races[name](Path(folder), arguments.precision, arguments.turns)
