"""Evaluation by sampled answers: how many are right, and how often one of k is."""

import math
from collections.abc import Mapping
from functools import partial
from statistics import fmean

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from lightron_core import Config
from lightron_core.api.sampling import SamplingOptions, Task, TaskSetting
from lightron_core.api.tools import PluginChoice
from lightron_plugins.tasks.episodes import Episode
from lightron_plugins.tasks.records import DataOptions, read_records
from lightron_plugins.tasks.rewards import RewardChoices, Rewards
from lightron_plugins.tasks.user_code import on_first_rank


class AnswersOptions(SamplingOptions, DataOptions):
    reward: RewardChoices = [PluginChoice.model_validate("exact-answer")]  # noqa: RUF012
    """As in `rollouts`. An answer is right if it gets 1 or more."""
    samples: PositiveInt = 1
    """Answers to each prompt."""
    k: tuple[PositiveInt, ...] = ()
    """For each of these, report pass@k. By default that is `samples`."""
    temperature: NonNegativeFloat | None = None  # type: ignore[assignment]
    """By default 0 for one answer, and 1 for more."""
    timeout: PositiveFloat = 300
    """Seconds that one call of a reward may take."""


class Answers(Task):
    """The accuracy of sampled answers, and pass@k."""

    options_model = AnswersOptions
    options: AnswersOptions

    def check(self, config: Config) -> None:
        options = self.options
        if max(options.k, default=0) > options.samples:
            raise self.error(f"pass@{max(options.k)} needs as many `samples`.")
        if options.samples > 1 and options.temperature == 0:
            raise self.error("at temperature 0, all `samples` would be the same.")
        self._rewards = Rewards(self, options.reward, options.timeout)

    def set_up(self, setting: TaskSetting) -> None:
        super().set_up(setting)
        self._records = read_records(self)
        self._prompts = setting.prompts.read(self._records)

    def evaluate(self) -> Mapping[str, float]:
        options, engine, count = self.options, self.setting.engine, self.options.samples
        how = options.model_dump(include=set(SamplingOptions.model_fields))
        how["temperature"] = (
            float(count > 1) if options.temperature is None else options.temperature
        )
        groups = engine.sample(self._records, n=count, seed=engine.config.training.seed, **how)
        episodes = [Episode(prompt) for prompt in self._prompts for _ in range(count)]
        for episode, answer in zip(episodes, (a for group in groups for a in group), strict=True):
            episode.add_answer(answer)
        steps = engine.step, engine.config.training.total_steps
        scores = on_first_rank(self.setting.world, partial(self._rewards.score, episodes, *steps))
        is_right = [total >= 1 for total in scores.totals]
        right = [sum(is_right[n : n + count]) for n in range(0, len(is_right), count)]
        found = {"accuracy": fmean(is_right)}
        for k in options.k or ([count] if count > 1 else []):
            found[f"pass@{k}"] = fmean(pass_at(k, each, count) for each in right)
        found["truncated_share"] = fmean(episode.is_truncated for episode in episodes)
        return {f"{options.title}/{name}": value for name, value in found.items()}


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
