"""Reinforcement learning, and on-policy distillation. A step goes:

    prompts -> a group of episodes for each -> rewards -> advantages -> examples -> updates

Each episode's draws follow from (seed, step, the prompt's number, its number in the group). So a
checkpoint needs nothing of this task, and a resume on any layout samples the same answers.
"""

import math
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from lightron_core import Config
from lightron_core.api.learning import make_objective
from lightron_core.api.sampling import (
    OWN_SAMPLER,
    SAMPLERS,
    Prompt,
    Sampler,
    Task,
    TaskSetting,
    stable_seed,
)
from lightron_core.api.tools import PhaseSchedule
from lightron_plugins.tasks import reporting
from lightron_plugins.tasks.advantages import (
    advantages_of,
    averaging_weights,
    groups_by_update,
    kept_answers,
    overlong_penalties,
)
from lightron_plugins.tasks.episodes import Episode
from lightron_plugins.tasks.options import RolloutOptions
from lightron_plugins.tasks.playing import Player
from lightron_plugins.tasks.replies import Replier
from lightron_plugins.tasks.rewards import Rewards, Scores
from lightron_plugins.tasks.user_code import on_first_rank

Example = dict[str, Any]
Line = dict[str, Any]
_MADE_HERE = {"advantage", "old_logprobs", "reward"}


def _with_only(example: Example, *columns: str) -> Example:
    wanted = "input_ids", "labels", "images", *columns
    return {name: example[name] for name in wanted if name in example}


class Rollouts(Task):
    """Sample answers to the data's prompts, score them, and train on them."""

    options_model = RolloutOptions
    options: RolloutOptions

    def check(self, config: Config) -> None:
        options, objective = self.options, make_objective(config.objective)
        self._columns = {column.name for column in objective.fields.values()}
        if (
            objective.documents_per_example > 1
            or self._columns - _MADE_HERE
            or objective.head_labels
        ):
            raise self.error(
                f"{objective.name} needs more than an answer and its advantage. Take the objective "
                "policy-gradient or distill."
            )
        if self._columns & {"advantage", "reward"} and not options.reward:
            raise self.error(f"{objective.name} needs a `reward`, as in `rewards.py:correct`.")
        if objective.scoring_temperature not in (1, options.temperature):
            raise self.error(f"{objective.name} has another temperature. Leave that one out.")
        if config.checkpoint.keep_best and not options.reward:
            raise self.error(
                "checkpoint.keep_best goes by the held-out reward, so name a `reward`."
            )
        fewest = min(phase.training.global_batch_size for phase in config.by_phase().values())
        if options.minibatches > fewest:
            raise self.error(f"minibatches: a step has only {fewest} groups to share out.")
        self._rewards = Rewards(self, options.reward, options.timeout)
        self._replier = Replier(self, options)
        self._sampler = SAMPLERS.make(options.sampler, f"{self.place}.sampler")

    def set_up(self, setting: TaskSetting) -> None:
        super().set_up(setting)
        engine = setting.engine
        self._schedule, self._training = PhaseSchedule(engine.config), engine.config.training
        if "old_logprobs" in self._columns:
            engine.trainer.model.objective.scoring_temperature = self.options.temperature
        self._player = Player(setting, self.options, self._replier)
        self._sampler.set_up(engine.trainer, setting.world)
        self._begun: dict[int, tuple[int, Callable[[], list[Episode]]]] = {}
        self._loaded_step: int | None = None  # whose weights the sampler has
        self._warned: set[str] = set()
        if self._sampler.inexact:
            self._warn_once(
                f"the sampler {self._sampler.name} is inexact: another launch gets other answers"
            )
        if self.options.reward and not self._columns & {"advantage", "reward"}:
            name = engine.config.objective.name
            self._warn_once(f"the reward is only reported: {name} learns from all answers alike")

    def close(self) -> None:
        self._sampler.close()

    def train_step(
        self,
        number: int,
        prompts_of: Callable[[int], list[Prompt]],
        update: Callable[[list[Example]], Line],
    ) -> tuple[Line, list[str]]:
        started = time.perf_counter()
        episodes, staleness = self._episodes(number, prompts_of)
        sampling_time = time.perf_counter() - started
        scores = self._score(episodes)
        examples, kept, penalty = self._examples(episodes, scores)
        gap = self._weigh_by_importance(examples) if self._sampler.inexact else {}
        self._save(number, examples, episodes, scores, kept)

        lines = [update(each) for each in self._updates(examples, kept)]
        line = reporting.of_updates(lines, self.options.passes, time.perf_counter() - started)
        line |= reporting.of_episodes(episodes, scores, self.options.group_size)
        line |= {"overlong_penalty": penalty} if self.options.overlong_penalty else {}
        line |= gap | {"sampling_time": sampling_time}
        line |= {"staleness": staleness} if self._sampler.inexact else {}
        every = (
            self._training.log_interval
            if self.options.show_every is None
            else self.options.show_every
        )
        shows = every and (number % every == 0 or number == 1)
        return line, [reporting.shown(episodes[0], scores)] if shows else []

    def evaluate_prompts(self, prompts: list[Prompt]) -> Line:
        """One episode of each, with the same seeds every time. The loss is minus the reward."""
        seed = stable_seed(self._training.seed, "evaluation")
        play = self._player.start(self._own_sampler, prompts, 1, seed, self._training.seq_length)
        scores = self._score(episodes := play())
        found = reporting.of_episodes(episodes, scores, group_size=1)
        found = ({"loss": -found["reward"]} if "reward" in found else {}) | found
        found["tokens"] = sum(episode.own_tokens for episode in episodes)
        return {f"eval_{name}": value for name, value in found.items()}

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.setting.world.console.warn(warning)

    @cached_property
    def _own_sampler(self) -> Sampler:
        if not self._sampler.inexact:
            return self._sampler
        sampler = SAMPLERS.make(OWN_SAMPLER, self.place)
        sampler.set_up(self.setting.engine.trainer, self.setting.world)
        return sampler

    def _episodes(
        self, number: int, prompts_of: Callable[[int], list[Prompt]]
    ) -> tuple[list[Episode], int]:
        """With the steps by which their sampler lagged. One that may lag then begins the next."""
        if number not in self._begun:
            self._begin(number, prompts_of(number), done=number - 1)
        loaded_step, finish = self._begun.pop(number)
        episodes = finish()
        if self._sampler.max_staleness and number < self._training.total_steps:
            self._begin(number + 1, prompts_of(number + 1), done=number - 1)
        return episodes, number - 1 - loaded_step

    def _begin(self, number: int, prompts: list[Prompt], done: int) -> None:
        options, sampler = self.options, self._sampler
        if self._loaded_step is None or number - 1 - self._loaded_step > sampler.max_staleness:
            sampler.load_weights(self.setting.export)
            self._loaded_step = done
        seq_length = self._schedule.at(number).training.seq_length
        if max(len(prompt.ids) for prompt in prompts) + options.max_new_tokens > seq_length:
            self._warn_once(
                "after some prompts, training.seq_length leaves an answer less room than "
                "rollouts.max_new_tokens"
            )
        seed = stable_seed(self._training.seed, "rollouts", number)
        finish = self._player.start(sampler, prompts, options.group_size, seed, seq_length)
        self._begun[number] = self._loaded_step, finish

    def _score(self, episodes: list[Episode]) -> Scores:
        steps = self.setting.engine.step, self._training.total_steps
        scores = on_first_rank(self.setting.world, partial(self._rewards.score, episodes, *steps))
        if any(map(math.isnan, scores.totals)):
            self._warn_once(
                "every reward returned None for some answers, which are not learned from"
            )
        return scores

    def _examples(
        self, episodes: list[Episode], scores: Scores
    ) -> tuple[list[Example], np.ndarray, float]:
        """With whether each is trained on, as [prompts, group], and their mean penalty."""
        options = self.options

        def by_group(values: list[Any]) -> np.ndarray:
            return np.reshape(values, (-1, options.group_size))

        lengths = by_group([episode.own_tokens for episode in episodes])
        penalties = overlong_penalties(by_group([each.longest_turn for each in episodes]), options)
        rewards = by_group(scores.totals) - penalties
        kept = kept_answers(
            by_group(scores.totals), by_group([e.is_truncated for e in episodes]), options
        )
        advantages = advantages_of(rewards, options) * averaging_weights(lengths, kept, options)
        examples = [episode.as_example() for episode in episodes]
        for example, reward, advantage in zip(examples, rewards.flat, advantages.flat, strict=True):
            example["advantage"] = float(advantage)
            example["reward"] = None if math.isnan(reward) else float(reward)
        return examples, kept, float(penalties.mean())

    def _weigh_by_importance(self, examples: list[Example]) -> Line:
        """The ratio then starts from this step's weights, and a capped weight covers the lag."""
        plain = [_with_only(each) for each in examples]
        own = self.setting.engine.logprobs(
            plain, like_ids=True, temperature=self.options.temperature
        )
        gap = targets = 0
        for example, logprobs in zip(examples, own, strict=True):
            log_ratios = logprobs.double().numpy() - example["old_logprobs"]
            weights = np.exp(np.minimum(log_ratios, np.log(self.options.importance_cap)))
            example["advantage"] = (weights * example["advantage"]).tolist()
            example["old_logprobs"] = logprobs.tolist()
            gap += np.abs(log_ratios).sum()
            targets += sum(label >= 0 for label in example["labels"])
        return {"logprob_gap": float(gap) / targets}

    def _updates(self, examples: list[Example], kept: np.ndarray) -> list[list[Example]]:
        """The examples of each update. A step that has dropped all still has one, on no target."""
        trained = [_with_only(example, *sorted(self._columns)) for example in examples]
        numbers = np.arange(kept.size).reshape(kept.shape)
        if not (shares := groups_by_update(kept, self.options)):
            self._warn_once("a step has dropped all its answers, so its gradient is 0")
            return [[reporting.without_targets(trained[0])]]
        one_pass = [[trained[n] for n in numbers[share][kept[share]]] for share in shares]
        return one_pass * self.options.passes

    def _save(
        self,
        number: int,
        examples: list[Example],
        episodes: list[Episode],
        scores: Scores,
        kept: np.ndarray,
    ) -> None:
        folder, every = self.setting.folder, self.options.save_every
        if folder and every and number % every == 0:
            path = folder / "rollouts" / f"step-{number}.jsonl"
            write = partial(
                reporting.write, path, examples, episodes, scores, kept.flatten().tolist()
            )
            on_first_rank(self.setting.world, write)
