"""metrics.jsonl: a line for each step as it ends, and each step once, however often it resumes."""

import json
import math
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightron_core.checkpoint.locations import write_durably
from lightron_core.errors import counted

Line = dict[str, Any]


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or type(line.get("step", 0)) is not int:
        return None
    losses = (line[key] for key in ("loss", "eval_loss") if line.get(key) is not None)
    return line if all("step" in line and type(loss) in (int, float) for loss in losses) else None


def _texts(output_dir: Path) -> list[bytes]:
    path = output_dir / "metrics.jsonl"
    return (
        [text for text in path.read_bytes().splitlines() if text.strip()] if path.exists() else []
    )


def read_metrics(output_dir: Path) -> list[Line]:
    """The sound lines of metrics.jsonl, if there is one. A number that was not finite is None."""
    return list(filter(None, map(_parsed, _texts(output_dir))))


def has_evaluation(output_dir: Path, step: int) -> bool:
    with suppress(OSError):
        return any(
            line["step"] == step and any(key.startswith("eval_") for key in line)
            for line in read_metrics(output_dir)
        )
    return False


def best_evaluation(output_dir: Path, steps: Collection[int | None]) -> tuple[float, int] | None:
    """The lowest validation loss after any of `steps`, and that step."""
    lines = (line for line in read_metrics(output_dir) if line.get("eval_loss") is not None)
    return min(((e["eval_loss"], e["step"]) for e in lines if e["step"] in steps), default=None)


def _finite(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_line(line: Line) -> str:
    return json.dumps(_finite(line)) + "\n"


class MetricsFile:
    def __init__(self, output_dir: Path, done: int) -> None:
        """Keep the lines up to step `done`. `open` moves later ones to another file."""
        self._path = path = output_dir / "metrics.jsonl"
        self.kept: list[Line] = []
        self.warnings: list[str] = []
        texts = _texts(output_dir)
        kept = []
        discarded = []
        damaged = []
        for number, text in enumerate(texts, 1):
            line = _parsed(text)
            if line is not None and done and line.get("step", 0) <= done:
                self.kept.append(line)
                kept.append(text + b"\n")
            else:
                discarded.append(text + b"\n")
            if line is None and number < len(texts):  # a crash may have cut the last one short
                damaged.append(number)
        moved = "moved to metrics.discarded.jsonl"
        if damaged:
            lines = counted(len(damaged), "damaged line")
            self.warnings.append(f"{path} has {lines}, first line {damaged[0]}; {moved}")
        if discarded and not done:
            self.warnings.append(
                f"{output_dir} has no checkpoint, so the run starts from step 0. Its earlier "
                f"metrics are {moved}"
            )
        self._texts = kept, discarded

    def open(self) -> None:
        kept, discarded = self._texts
        if discarded:
            with self._path.with_name("metrics.discarded.jsonl").open("ab") as file:
                file.writelines(discarded)
        fresh = self._path.with_name(".metrics.jsonl")
        write_durably(fresh, b"".join(kept))
        self._file = fresh.replace(self._path).open("a", buffering=1)

    def write(self, line: Line) -> None:
        self._file.write(as_line(line))

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
