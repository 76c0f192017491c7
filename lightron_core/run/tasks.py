"""What a task is: something that the model is asked to do, to be measured or to learn from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightron_core.config.data import SourceOptions
from lightron_core.config.options import PluginChoice
from lightron_core.config.schema import Config
from lightron_core.data.examples import Record
from lightron_core.data.prompts import Prompt, PromptReader
from lightron_core.engine.component import Component
from lightron_core.engine.exports import Export
from lightron_core.engine.registry import Registry
from lightron_core.run.world import World

Line = dict[str, Any]
Update = Callable[[Sequence[Mapping[str, Any]]], Line]
"""Trains on examples of token ids, updates the weights, and returns the metrics of that."""


@dataclass(frozen=True)
class TaskSetting:
    """What a task is set up with."""

    engine: Any
    """The `Engine`, for its `sample`, `logprobs`, `trainer`, `config` and `step`."""
    world: World
    prompts: PromptReader
    records: Callable[[SourceOptions, str], list[Record]]
    """From a source's options, and their place in the config, to its records."""
    export: Callable[[bool], Export]
    """For `Sampler.load_weights`."""
    folder: Path | None
    """Where the first rank may write. None in a program's own Engine. If `output_dir` is a URL,
    the files `*/*.jsonl` are uploaded to it with each checkpoint."""
    has_prompts: bool
    """Whether the run learns answers to prompts."""


class Task(Component):
    """The base of every task. All ranks call it alike, and must get the same results."""

    def check(self, config: Config) -> None:
        """Raise for what is wrong with its options. It comes before any rank starts."""

    def set_up(self, setting: TaskSetting) -> None:
        """Called once, after the weights are loaded."""
        self.setting = setting

    def evaluate(self) -> Mapping[str, float]:
        """For `eval.tasks`: numbers by name. Each gets the prefix `eval_`."""
        raise self.error("this task measures nothing, so it cannot stand in eval.tasks.")

    def train_step(
        self, number: int, prompts_of: Callable[[int], list[Prompt]], update: Update
    ) -> tuple[Line, list[str]]:
        """For `rollouts`: make the examples of step `number` and train on them.

        `prompts_of` reads each step's once, in order. It returns the step's line of metrics, and
        notes for the console. Raise DataFailure, on all ranks, to have the run save and end.
        """
        raise NotImplementedError

    def evaluate_prompts(self, prompts: list[Prompt]) -> Line:
        """For `rollouts`: the line of an evaluation on held-out prompts."""
        raise NotImplementedError

    def finish(self) -> None:
        """Training has ended without a signal, and is saved."""

    def close(self) -> None:
        pass


TASKS = Registry("lightron.tasks", Task, "task")


def _task(name: str, options: Any, place: str) -> Task:
    return TASKS.make(PluginChoice.model_validate({name: options}), place)


def rollouts_of(config: Config) -> Task | None:
    return None if config.rollouts is None else _task("rollouts", config.rollouts, "rollouts")


def resolved_rollouts(options: dict[str, Any] | None) -> dict[str, Any] | None:
    """With their defaults."""
    return options and _task("rollouts", options, "rollouts").options.model_dump(mode="json")


class Tasks:
    """Those that a config names, with those that `rollouts` and `logging.sample` stand for."""

    def __init__(self, config: Config) -> None:
        self.rollouts, sample = rollouts_of(config), config.logging.sample
        self.measuring = [
            TASKS.make(choice, f"eval.tasks[{number}] {choice.name}")
            for number, choice in enumerate(config.eval.tasks if config.eval else ())
        ]
        last = [] if sample is None else [_task("sample", {"prompt": sample}, "logging.sample")]
        self._all = [*filter(None, [self.rollouts]), *self.measuring, *last]
        for task in self._all:
            task.check(config)

    def __iter__(self) -> Iterator[Task]:
        return iter(self._all)

    def evaluate(self) -> Line:
        line: Line = {}
        for task in self.measuring:
            for name, value in task.evaluate().items():
                if f"eval_{name}" in line:
                    raise task.error(f"an earlier task reports {name} too. Give one a `label`.")
                line[f"eval_{name}"] = value
        return line
