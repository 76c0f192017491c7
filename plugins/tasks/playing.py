"""Plays episodes to their ends: the model's turn, a reply, the model's turn again."""

from collections.abc import Callable, Sequence
from functools import partial

from lightron_core.api.sampling import (
    Answer,
    DataFailure,
    Prompt,
    Query,
    Sampler,
    TaskSetting,
    stable_seed,
)
from lightron_plugins.tasks.episodes import Episode
from lightron_plugins.tasks.options import RolloutOptions
from lightron_plugins.tasks.replies import Replier
from lightron_plugins.tasks.user_code import on_first_rank


class Player:
    def __init__(self, setting: TaskSetting, options: RolloutOptions, replier: Replier) -> None:
        self._world, self._reader = setting.world, setting.prompts
        self._options, self._replier = options, replier
        self._stop_ids = self._reader.stop_ids(options.stop)

    def start(
        self, sampler: Sampler, prompts: list[Prompt], count: int, seed: int, seq_length: int
    ) -> Callable[[], list[Episode]]:
        """Begin `count` episodes of each prompt. Returns what finishes them, group after group."""
        prompts = self._replier.with_tools(prompts, self._reader)
        if full := next((each for each in prompts if len(each.ids) >= seq_length), None):
            cause = "with the tools, this prompt leaves no room in training.seq_length"
            raise DataFailure(f"{full.place}: {cause}.")
        groups = [
            [Episode(prompt, stable_seed(seed, number, sample)) for sample in range(count)]
            for number, prompt in enumerate(prompts)
        ]
        first_turns = self._start_turn(sampler, groups, seq_length)

        def finish() -> list[Episode]:
            episodes = [episode for group in groups for episode in group]
            on_first_rank(self._world, partial(self._replier.make_environments, episodes))
            going_on = self._after_turn(episodes, first_turns(), seq_length)
            while going_on:
                answers = self._start_turn(sampler, [[each] for each in going_on], seq_length)()
                going_on = self._after_turn(going_on, answers, seq_length)
            return episodes

        return finish

    def _start_turn(
        self, sampler: Sampler, groups: Sequence[list[Episode]], seq_length: int
    ) -> Callable[[], list[Answer]]:
        """The episodes of a group have had the same tokens so far."""
        queries = [
            Query(
                first.prompt.ids + first.ids,
                [episode.seed for episode in (first, *others)],
                min(self._options.max_new_tokens, seq_length - first.length),
                self._stop_ids,
                first.prompt.attachments,
            )
            for first, *others in groups
        ]
        wait = sampler.start(queries, self._options)
        return lambda: [answer for group in wait() for answer in group]

    def _after_turn(
        self, episodes: list[Episode], answers: list[Answer], seq_length: int
    ) -> list[Episode]:
        """Returns those that have got a reply, and have room and a turn left to go on from it."""
        for episode, answer in zip(episodes, answers, strict=True):
            answer.text = self._reader.text(answer.ids)
            episode.add_answer(answer)
        if not self._replier.has_any:
            return []
        ended = {e: a.ids for e, a in zip(episodes, answers, strict=True) if not e.is_truncated}
        ask = partial(self._replier.reply, list(ended), list(ended.values()), self._reader)
        going_on = []
        for episode, reply in zip(ended, on_first_rank(self._world, ask), strict=True):
            if reply and reply.calls:
                episode.messages[-1]["tool_calls"] = reply.calls
            if not reply or episode.turns == self._options.max_turns:
                continue
            episode.is_truncated = episode.length + len(reply.ids) >= seq_length
            if not episode.is_truncated:
                episode.add_reply(reply.ids, reply.messages)
                going_on.append(episode)
        return going_on
