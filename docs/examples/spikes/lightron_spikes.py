"""`lightron spikes RUN_DIR` lists the steps whose loss stands out from the preceding ones.

A loss stands out if it is not finite, or lies far above the median of the steps before it. Far is
measured in their median distance from that median, so one spike does not hide the next, as it
would with a mean and a standard deviation.
"""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from lightron_core.api import Console, LightronError, counted, nearest_path
from lightron_core.api.commands import Command

FEWEST = 5  # losses that it takes to say what is usual


def find_spikes(steps: list[dict[str, Any]], window: int, threshold: float) -> Iterator[str]:
    before: deque[float] = deque(maxlen=window)
    for line in steps:
        if (loss := line["loss"]) is None:  # JSON has no NaN
            yield f"step {line['step']}: the loss is not finite"
            continue
        if len(before) >= FEWEST:
            usual = median(before)
            # Without the floor, any rise after a flat stretch would stand out.
            spread = max(median(abs(each - usual) for each in before), 0.01 * abs(usual))
            if loss > usual + threshold * spread:
                yield f"step {line['step']}: loss {loss:.4f}, after a median of {usual:.4f}"
        before.append(loss)


class Spikes(Command):
    """List the steps of a run whose loss stands out from the preceding ones."""

    api_version = 1

    def run(
        self,
        run_dir: Annotated[Path, typer.Argument(help="A run's output_dir, on this machine.")],
        window: Annotated[int, typer.Option(min=FEWEST, help="Steps to compare with.")] = 50,
        threshold: Annotated[float, typer.Option(help="In median distances.")] = 6.0,
    ) -> None:
        if not threshold > 0:  # NaN too
            raise LightronError(f"--threshold is {threshold}, expected a number above 0.")
        if not (path := run_dir / "metrics.jsonl").is_file():
            raise LightronError(f"{path}: there is no such file. {nearest_path(path)}")
        from lightron_core.api.tools import read_metrics  # it needs torch, and --help must not

        console, lines = Console(), read_metrics(run_dir)
        # read_metrics passes over damaged lines, one of which may have been a spike.
        if (damaged := path.read_bytes().count(b"\n") - len(lines)) > 0:
            console.warn(f"{path}: left out {counted(damaged, 'damaged line')}.")
        steps = [line for line in lines if "loss" in line]  # an evaluation's has none
        spikes = list(find_spikes(steps, window, threshold))
        for spike in spikes:
            console.say(spike)
        console.say(f"{counted(len(spikes), 'spike')} in {counted(len(steps), 'step')}.")
        if len(steps) <= FEWEST:
            console.warn(f"a loss is only judged once {FEWEST} have come before it.")
