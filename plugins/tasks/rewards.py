"""Scores episodes with reward functions, which are called as TRL calls them."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from lightron_core.api import (
    Component,
    LightronError,
    Options,
    first_line,
    import_object,
    suggest,
    validate,
)
from lightron_core.api.tools import PluginChoice
from lightron_plugins.tasks.bundled_rewards import BUNDLED
from lightron_plugins.tasks.episodes import Episode
from lightron_plugins.tasks.user_code import accepted_by, outcomes_of, what_went_wrong

RewardChoices = Annotated[
    list[PluginChoice], BeforeValidator(lambda given: given if isinstance(given, list) else [given])
]


class _Weight(Options):
    weight: float = 1.0


class _Reward(NamedTuple):
    name: str
    function: Callable[..., Any]
    weight: float


@dataclass
class Scores:
    """Each list has an item for each episode."""

    totals: list[float]
    """NaN where no function has a say."""
    by_name: dict[str, list[float | None]] = field(default_factory=dict)
    """None where a function has no say."""
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """What the functions gave to `log_metric` and `log_extra`."""


class Rewards:
    def __init__(self, task: Component, choices: Sequence[PluginChoice], seconds: float) -> None:
        self._task, self._seconds = task, seconds
        self._rewards: list[_Reward] = []
        for choice in choices:
            try:
                self._rewards.append(self._load(choice))
            except LightronError as error:
                raise task.error(f"reward {choice.name}: {error}") from None

    def score(self, episodes: Sequence[Episode], step: int, total_steps: int) -> Scores:
        """`step` counts the updates so far."""
        scores = Scores([0.0] * len(episodes))
        state = SimpleNamespace(global_step=step, max_steps=total_steps)
        calls = [self._call(reward, episodes, state, scores) for reward in self._rewards]
        outcomes = outcomes_of(calls, self._seconds)
        for reward, outcome in zip(self._rewards, outcomes, strict=False):
            if isinstance(outcome, BaseException):
                raise self._failure(reward, outcome, episodes, state)
            scores.by_name[reward.name] = values = self._numbers(reward, outcome, episodes)
            for number, value in enumerate(values):
                scores.totals[number] += reward.weight * (value or 0.0)
        for number, given in enumerate(zip(*scores.by_name.values(), strict=True)):
            if all(value is None for value in given):
                scores.totals[number] = math.nan
        return scores

    def _load(self, choice: PluginChoice) -> _Reward:
        options = dict(choice.options)
        weight = validate(_Weight, {"weight": options.pop("weight", 1.0)}, "its options").weight
        if kind := BUNDLED.get(choice.name):
            function: Any = kind(validate(kind.options_model, options, "its options"))
        elif ":" in choice.name:
            function = import_object(choice.name)
            try:  # a class, or a function that makes one
                function = (
                    function(**options) if options or isinstance(function, type) else function
                )
            except Exception as error:
                raise LightronError(
                    f"making it raised {type(error).__name__}: {first_line(error)}"
                ) from None
        else:
            raise LightronError(f"write `file.py:function`. {suggest(choice.name, BUNDLED)}")
        if not callable(function):
            raise LightronError(f"it is {function!r:.60}, not a function.")
        name = choice.name.rpartition(":")[2]
        is_taken = any(reward.name == name for reward in self._rewards)
        return _Reward(f"{name}-{len(self._rewards)}" if is_taken else name, function, weight)

    def _call(
        self, reward: _Reward, episodes: Sequence[Episode], state: Any, scores: Scores
    ) -> Callable[[], Any]:
        records = [episode.prompt.values for episode in episodes]
        names = dict.fromkeys(name for values in records for name in values if name != "prompt")
        keywords = {name: [values.get(name) for values in records] for name in names} | {
            "prompts": [values["prompt"] for values in records],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": [episode.ids for episode in episodes],
        }
        extras: dict[str, Any] = {
            "trainer_state": state,
            "log_metric": lambda name, value: scores.metrics[str(name)].append(float(value)),
            "log_extra": lambda name, values: scores.columns.update({str(name): _plain(values)}),
        }
        if episodes[0].environment is not None:
            extras["environments"] = [episode.environment for episode in episodes]
        # A copy, so that a function which edits its lists changes nothing that is trained on.
        return partial(reward.function, **accepted_by(reward.function, deepcopy(keywords) | extras))

    def _numbers(
        self, reward: _Reward, outcome: Any, episodes: Sequence[Episode]
    ) -> list[float | None]:
        values = outcome.tolist() if hasattr(outcome, "tolist") else outcome
        if not isinstance(values, list | tuple) or len(values) != len(episodes):
            cause = f"returned {outcome!r:.60}, not a number for each of {len(episodes)} answers"
            raise self._error(reward, cause, episodes[0])
        for value, episode in zip(values, episodes, strict=True):
            if value is not None and not _is_finite(value):
                raise self._error(reward, f"returned {value!r:.60}, no finite number", episode)
        return [None if value is None else float(value) for value in values]

    def _failure(
        self, reward: _Reward, error: BaseException, episodes: Sequence[Episode], state: Any
    ) -> LightronError:
        """It had all answers at once. Asking it for each prompt alone shows which is the cause."""
        groups = [list(group) for _, group in groupby(episodes, lambda each: id(each.prompt))]
        for group in groups if len(groups) > 1 else ():
            [alone] = outcomes_of([self._call(reward, group, state, Scores([]))], self._seconds)
            if isinstance(alone, BaseException):
                return self._error(reward, what_went_wrong(alone, self._seconds), group[0])
        others = f", with {len(groups) - 1} more that each pass alone" if groups[1:] else ""
        return self._error(reward, what_went_wrong(error, self._seconds), episodes[0], others)

    def _error(
        self, reward: _Reward, cause: str, episode: Episode, more: str = ""
    ) -> LightronError:
        place = episode.prompt.place
        return self._task.error(
            f"for the prompt at {place}{more}, the reward {reward.name} {cause}."
        )


def _plain(values: Any) -> list[Any]:
    """As a step's file will have them. What it cannot hold raises here, in the function's call."""
    return json.loads(json.dumps(list(values), default=str))


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
