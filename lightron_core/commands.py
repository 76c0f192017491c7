"""The commands' jobs, from Python. They start their own ranks, and need no `__main__` guard."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightron_core.checkpoint.folder import CheckpointFolder
from lightron_core.config import Config
from lightron_core.remote import as_path
from lightron_core.report.console import Console
from lightron_core.report.metrics import read_metrics
from lightron_core.run import jobs
from lightron_core.run.exporting import export_run
from lightron_core.run.jobs import evaluate
from lightron_core.verifying.verdict import verify

__all__ = ["Trained", "evaluate", "export", "train", "verify"]


@dataclass(frozen=True)
class Trained:
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""
    checkpoint: Path | None
    """The newest."""
    interrupted: bool
    """Whether a signal stopped the run before its last step."""


def train(config: Config, ranks: int | None = None) -> Trained:
    """Train, or resume from the newest checkpoint, as `lightron train` does."""
    status = jobs.train(config, ranks)
    checkpoints = CheckpointFolder(config.output_dir).newest_first()
    newest = checkpoints[0].path if checkpoints else None
    return Trained(read_metrics(config.output_dir), newest, interrupted=status != 0)


def export(
    run_dir: str | Path,
    out_dir: str | Path,
    dtype: str = "float32",
    *,
    adapter: bool = False,
    trust: Sequence[str] = (),
) -> Path:
    """Write the newest checkpoint as a transformers folder, as `lightron export` does."""
    for warning in export_run(as_path(run_dir), as_path(out_dir), dtype, adapter, trust)[1:]:
        Console().warn(warning.removeprefix("warning: "))
    return Path(out_dir)
