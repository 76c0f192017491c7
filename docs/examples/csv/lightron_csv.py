"""A reporter that keeps metrics.csv in the run's folder, with a row for each line of metrics.jsonl.

Choose it with `logging.reporters: [csv]`, or with `[{csv: {delimiter: ";"}}]`. A step and an
evaluation each get a row, and leave the other's columns empty.
"""

import csv
from pathlib import Path
from typing import Any, Literal

from lightron_core.api import Options, event
from lightron_core.api.tools import Reporter, Run


class CsvOptions(Options):
    delimiter: Literal[",", ";", "\t"] = ","
    """What stands between the cells of a row."""


class Csv(Reporter):
    """Keep the run's metrics in metrics.csv."""

    api_version = 1
    options_model = CsvOptions

    @event
    def run_started(self, run: Run) -> None:
        self._path = run.folder / "metrics.csv"
        # The old file may have steps after the checkpoint, which are about to be repeated.
        self._lines = list(run.history)
        self._write_anew()

    @event
    def line_recorded(self, line: dict[str, Any]) -> None:
        self._lines.append(line)
        if line.keys() <= self._columns.keys():
            self._append(self._path, [line])
        else:  # The header must grow. That is rare, so the time stays linear in the steps.
            self._write_anew()

    def _write_anew(self) -> None:
        keys = ["step", *(key for line in self._lines for key in line)]
        self._columns = {key: key for key in keys}  # as a row, it is the header
        draft = self._path.with_suffix(".csv.new")
        draft.unlink(missing_ok=True)
        self._append(draft, [self._columns, *self._lines])
        draft.replace(self._path)  # so that a reader never finds half a table

    def _append(self, path: Path, lines: list[dict[str, Any]]) -> None:
        # It is closed each time, since no event announces a crash.
        with path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(self._columns), delimiter=self.options.delimiter)
            writer.writerows(lines)
