"""The console: live on a terminal, plain lines anywhere else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import rich.console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from lightron_core.errors import line_breaks, printable


class Console:
    def __init__(self, silent: bool = False) -> None:
        how: dict[str, Any] = {"quiet": silent, "soft_wrap": True, "highlight": False}
        self._out = rich.console.Console(**how)
        self._errors = rich.console.Console(stderr=True, **how)
        self._live = self._out.is_terminal and not silent
        self._bar: Progress | None = None

    def say(self, *parts: str | tuple[str, str], indent: int = 0) -> None:
        """Print texts, each alone or with a style. None of them is read as markup.

        On a terminal, long lines break between words, and go on after `indent` spaces.
        """
        self._out.print(_wrapped(_styled(parts), self._out, indent))

    def warn(self, text: str) -> None:
        console = self._out if self._bar else self._errors
        label = "warning: "
        console.print(_wrapped(_styled([(label, "yellow"), text]), console, len(label)))

    def status(self, text: str) -> None:
        """For someone who is watching; logs and pipes do without."""
        if self._live:
            self.say((text, "dim"))

    def facts(self, rows: list[tuple[str, str]]) -> None:
        width = max(len(label) for label, _ in rows)
        for label, text in rows:
            self.say((label.ljust(width + 2), "bold cyan"), text, indent=width + 2)

    def table(self, title: str, columns: list[str], rows: list[list[str]]) -> None:
        """A line for each row, however wide."""
        cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (columns, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        self.say((f"\n{title}", "bold"))
        for number, row in enumerate(cells):
            line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            self._out.print(Text(line.rstrip(), "" if number else "bold"))

    @property
    def is_live(self) -> bool:
        return self._live

    @contextmanager
    def progress(self, total: int | None, done: int = 0) -> Iterator[Any]:
        """Gives `show(done, total, text)`, which moves a bar if this is a terminal."""
        columns = (
            BarColumn(14),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        bar = Progress(*columns, console=self._out, transient=True, refresh_per_second=4)
        task = bar.add_task("", total=total, completed=done)

        def show(done: int, total: int | None, text: str) -> None:
            bar.update(task, completed=done, total=total, description=text)
            if self._live and not self._bar:
                self._bar = bar
                bar.start()

        try:
            yield show
        finally:
            if self._bar:
                bar.stop()
            self._bar = None

    @contextmanager
    def tokenising(self) -> Iterator[Any]:
        with self.progress(None) as show:
            yield lambda read, size, tokens: show(read, size, f"tokenising: {tokens:,} tokens")


def _styled(parts: Sequence[str | tuple[str, str]]) -> Text:
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def _wrapped(text: Text, console: rich.console.Console, indent: int) -> Text:
    breaks = line_breaks(text.plain, console.width, indent) if console.is_terminal else []
    starts = [0, *(place + 1 for place in breaks)]
    lines = [text[start:end] for start, end in zip(starts, [*breaks, len(text)], strict=True)]
    return Text("\n" + " " * indent).join(lines)


def fact_in_words(value: float | str) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def evaluation_line(line: dict[str, Any]) -> str:
    others = {
        k.removeprefix("eval_"): v for k, v in line.items() if k not in ("step", "eval_tokens")
    }
    numbers = (
        f"{name} {value:,.{2 if name == 'perplexity' else 4}f}" for name, value in others.items()
    )
    size = f"  on {line['eval_tokens']:,} tokens" if "eval_tokens" in line else ""
    return f"eval after step {line['step']}  {'  '.join(numbers)}{size}"
