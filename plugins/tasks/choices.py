"""Evaluation by multiple choice: which of a question's answers the model finds likeliest."""

import json
import string
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lightron_core.api import LightronError, error_at, suggest
from lightron_core.api.data import Record
from lightron_core.api.family import NO_TARGET
from lightron_core.api.sampling import Task, TaskSetting
from lightron_plugins.tasks.records import DataOptions, read_records

_COLUMNS = "prompt", "messages", "text", "input_ids", "system", "choices", "answer"


class _Question(NamedTuple):
    examples: list[dict[str, Any]]
    sizes: list[int]
    """Of each choice, in characters or, for ids, in tokens."""
    right: int


class Choices(Task):
    """Records have `prompt`, `choices`, and as `answer` an index from 0, a letter or a choice."""

    options_model = DataOptions
    options: DataOptions

    def set_up(self, setting: TaskSetting) -> None:
        super().set_up(setting)
        if unknown := [name for name in self.options.columns if name not in _COLUMNS]:
            raise self.error(
                f"columns: it reads no {unknown[0]!r}. {suggest(unknown[0], _COLUMNS)}"
            )
        records = read_records(self)
        prompts = setting.prompts.read(records)
        self._questions = []
        for record, prompt in zip(records, prompts, strict=True):
            try:
                self._questions.append(self._question(record, prompt.ids))
            except LightronError as error:
                raise error_at(record.place, error) from None
            for example in self._questions[-1].examples if prompt.attachments else ():
                example["images"] = prompt.attachments

    def evaluate(self) -> Mapping[str, float]:
        examples = [example for question in self._questions for example in question.examples]
        logprobs = iter(self.setting.engine.logprobs(examples, temperature=1.0))
        plain, by_size = [], []
        for own, sizes, right in self._questions:
            totals = np.array([float(next(logprobs).sum()) for _ in own])
            plain.append(totals.argmax() == right)
            by_size.append((totals / sizes).argmax() == right)
        title = self.options.title
        return {f"{title}/accuracy": fmean(plain), f"{title}/normalised_accuracy": fmean(by_size)}

    def _question(self, record: Record, prompt: list[int]) -> _Question:
        choices: Any = record.values.get("choices")
        answer = record.values.get("answer")
        if isinstance(choices, dict) and answer in choices.get("label", ()):  # as ARC has them
            choices, answer = choices.get("text"), choices["label"].index(answer)
        choices = _listed(choices)
        examples = []
        for choice in choices:
            ids = choice if isinstance(choice, list) else self._ids_after(prompt, str(choice))
            examples.append({"input_ids": prompt + ids, "labels": [NO_TARGET] * len(prompt) + ids})
        longest = max(len(example["input_ids"]) for example in examples)
        if longest > (limit := self.setting.engine.config.training.seq_length):
            raise LightronError(f"it has {longest} tokens, and training.seq_length is {limit}")
        sizes = [len(each if isinstance(each, list) else str(each)) for each in choices]
        return _Question(examples, sizes, _index_of(answer, choices))

    def _ids_after(self, prompt: list[int], choice: str) -> list[int]:
        """A space comes between them, unless the prompt ends in white space or a special token."""
        if not (tokenizer := self.setting.prompts.tokenizer):
            raise LightronError("its choices are text, and the model has no tokenizer")
        ends_in_a_word = (self.setting.prompts.text(prompt[-1:]) or "")[-1:].strip()
        text = f" {choice}" if ends_in_a_word and not choice[0].isspace() else choice
        return [int(each) for each in tokenizer.encode([text])[0]]


def _listed(choices: Any) -> list[Any]:
    if isinstance(choices, str) and choices.startswith("["):  # a table's cell
        with suppress(ValueError):
            choices = json.loads(choices)
    if (
        not isinstance(choices, list)
        or len(choices) < 2
        or any(c in ("", [], None) for c in choices)
    ):
        raise LightronError(f"`choices` must be a list of two or more, found {choices!r:.60}")
    return choices


def _index_of(answer: Any, choices: list[Any]) -> int:
    """A number is an index, even if a choice is that number too. Text is first a choice."""
    names = [str(index) for index in range(len(choices))], string.ascii_uppercase[: len(choices)]
    ways = [names[0]] if type(answer) is int else [list(map(str, choices)), *map(list, names)]
    for way in ways:
        if str(answer) in way:
            return way.index(str(answer))
    raise LightronError(
        f"`answer` must name one of its {len(choices)} choices, found {answer!r:.60}"
    )
