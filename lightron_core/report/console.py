"""The console: live on a terminal, plain lines anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from lightron_core.errors import printable, size_in_words


class Console:
    def __init__(self, silent: bool = False) -> None:
        self._out, self._errors = (
            rich.console.Console(quiet=silent, soft_wrap=True, highlight=False, stderr=stderr)
            for stderr in (False, True)
        )
        self._live = self._out.is_terminal and not silent
        self._bar: Progress | None = None

    def say(self, *parts: str | tuple[str, str]) -> None:
        """Print texts, each alone or with a style. None of them is read as markup."""
        pairs = [(part, "") if isinstance(part, str) else part for part in parts]
        self._out.print(Text.assemble(*((printable(text), style) for text, style in pairs)))

    def warn(self, text: str) -> None:
        console = self._out if self._bar else self._errors
        console.print(Text.assemble(("warning: ", "yellow"), printable(text)))

    def status(self, text: str) -> None:
        """For someone who is watching; logs and pipes do without."""
        if self._live:
            self.say((text, "dim"))

    def facts(self, rows: list[tuple[str, str]]) -> None:
        width = max(len(label) for label, _ in rows)
        for label, text in rows:
            self.say((label.ljust(width + 2), "bold cyan"), text)

    def table(self, title: str, columns: list[str], rows: list[list[str]]) -> None:
        """A line for each row, however wide, so that no word is broken."""
        cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (columns, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        self.say((f"\n{title}", "bold"))
        for number, row in enumerate(cells):
            line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            self.say((line.rstrip(), "" if number else "bold"))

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


def step_line(line: dict[str, Any], total_steps: int) -> str:
    return (
        f"step {line['step']:>{len(str(total_steps))}}/{total_steps}  loss {line['loss']:.4f}  "
        f"grad {line['grad_norm']:.2f}  lr {line['lr']:.1e}  "
        f"{line['tokens_per_second']:,.0f} tokens/s  {size_in_words(line['peak_memory'])}"
    )


def fact_in_words(value: float | str) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def evaluation_line(line: dict[str, Any]) -> str:
    others = {
        k.removeprefix("eval_"): v for k, v in line.items() if k not in ("step", "eval_tokens")
    }
    figures = (
        f"{name} {value:,.{2 if name == 'perplexity' else 4}f}" for name, value in others.items()
    )
    return (
        f"eval after step {line['step']}  {'  '.join(figures)}  on {line['eval_tokens']:,} tokens"
    )
