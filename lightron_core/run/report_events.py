"""The events that a reporter may listen to, with `@event`. They come on the first rank alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightron_core.config.schema import Config
from lightron_core.console import Console
from lightron_core.engine.dispatch import event_spec as spec


@dataclass(frozen=True)
class Run:
    """What a reporter is told of the run."""

    config: Config
    """With its length in steps."""
    folder: Path
    """Where to write: `output_dir` or, if that is a URL, a folder on this machine."""
    step: int
    """The steps that were done before this launch."""
    history: Sequence[dict[str, Any]]
    """Their lines of metrics.jsonl. Later steps of an earlier launch will be repeated."""
    description: Sequence[tuple[str, str]]
    """The mesh, the model, the data and the step, each as a label and a text."""
    console: Console
    has_tokenizer: bool
    """Whether its checkpoints have one."""
    has_prompts: bool
    """Whether it learns answers to prompts."""


@spec
def run_started(run: Run) -> None:
    """The first step of this launch comes next."""


@spec
def line_recorded(line: dict[str, Any], notes: Sequence[str]) -> None:
    """metrics.jsonl has a new line: a step's, with `loss`, or else an evaluation's."""


@spec
def before_save(number: int) -> None:
    """The checkpoint of step `number` is about to be written."""


@spec
def run_ended() -> None:
    """This launch has no more steps: it is finished, stopped or refused. A crash skips it."""


@spec
def training_finished(run: Run) -> None:
    """The run has ended without a signal, and is saved. It also comes if no step was left."""
