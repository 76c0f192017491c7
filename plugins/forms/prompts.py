"""Prompts for the model to answer. Each keeps its record, whose other columns rewards may read."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from lightron_core.api import error_at
from lightron_core.api.data import ColumnUse, FormSetting, Record, Tokens
from lightron_core.api.family import NO_TARGET
from lightron_plugins.forms.columns import FOR_TEMPLATE, ByColumns, Layouts
from lightron_plugins.forms.encoding import joined
from lightron_plugins.forms.examples import (
    Conversation,
    Example,
    Text,
    instruction_of,
    make_example,
    turns_in,
    with_context,
)
from lightron_plugins.forms.messages import PICTURE, as_parts, plain_turn, read_turns
from lightron_plugins.forms.pictures import COLUMN
from lightron_plugins.forms.values import parsed, plain_name, text_of

_CONTEXT = "history", *FOR_TEMPLATE
_PARTS_OF_PROMPTS = (
    "question",
    "query",
    "problem",
    "instruction",
    "input",
    "context",
    "system_prompt",
)


class Prompts(ByColumns):
    """What comes before an answer: `prompt`, `messages`, `text` as it is, or `input_ids`."""

    revision = 0
    hands_on_columns = True
    layouts: ClassVar[Layouts] = {
        ("input_ids",): ("attention_mask",),
        ("prompt",): _CONTEXT,
        ("messages",): _CONTEXT,
        ("conversations",): _CONTEXT,
        ("instruction",): ("input", *_CONTEXT),
        ("question",): _CONTEXT,
        ("text",): (),
    }

    def set_up(self, setting: FormSetting) -> None:
        super().set_up(setting)
        self.reads_length = True

    def use_of(self, columns: Collection[str]) -> ColumnUse | None:
        use = super().use_of(columns)
        return use and ColumnUse(list(columns), use.required)

    def what_is_needed(self, columns: Collection[str]) -> str:
        return (
            ", but a prompt needs `prompt`, `messages`, `text` or `input_ids`. Name yours in "
            "`columns`, as in `{prompt: problem}`"
        )

    def misuse(self, record: Record, layout: dict[str, str]) -> str | None:
        read = [record.values[name] for name in layout.values()]
        for name, value in record.values.items():
            is_for_the_model = plain_name(name) in _PARTS_OF_PROMPTS and isinstance(value, str)
            is_left_out = is_for_the_model and name not in self.setting.source.ignored_columns
            if is_left_out and json.dumps(value.strip())[1:-1] not in json.dumps(read, default=str):
                return f"the column `{name}` is no part of the prompt: only rewards get it"
        return None

    def make_example(self, values: dict[str, Any], record: Record) -> Any:
        if isinstance(ids := values.get("prompt"), list) and ids and isinstance(ids[0], int):
            values = {"input_ids": ids}
        prompt = make_example(values) if {"input_ids", "text"} & set(values) else _question(values)
        if isinstance(prompt, Conversation) and prompt.turns[-1].role == "assistant":
            self.findings.warn("a prompt ends with an answer, which is left out", record.place)
            prompt = replace(prompt, turns=prompt.turns[:-1]) if prompt.turns[:-1] else None
        return prompt and (prompt, record)

    def with_pictures(self, example: Any, illustrated: Callable[[Example], Example]) -> Any:
        prompt, record = example
        return illustrated(prompt), record

    def encode_examples(self, examples: list[tuple[str, Any]]) -> list[Tokens]:
        encoded = self._encoder.encode_prompts([(place, each[0]) for place, each in examples])
        return [
            self._with_one_target(tokens, prompt, record)
            for tokens, (_, (prompt, record)) in zip(encoded, examples, strict=True)
        ]

    @classmethod
    def made_up_record(cls, ids: Callable[[int, int], list[int]]) -> dict[str, Any]:
        return {"input_ids": ids(1, 12)}

    def _with_one_target(self, tokens: Tokens, prompt: Example, record: Record) -> Tokens:
        """The target stands for the answer. A prompt is never cut, which would change the task."""
        ids, limit = tokens.ids, self.setting.seq_length
        if len(ids) >= limit:
            if self.setting.overlong == "error":
                cause = f"this prompt has {len(ids)} tokens, and training.seq_length is {limit}"
                raise error_at(record.place, f"{cause}. Raise it, to leave room for an answer")
            cause = "a prompt leaves no room for an answer in training.seq_length, and is dropped"
            self.findings.warn(cause, record.place)
            return Tokens(np.zeros(0, np.int32))
        ignored = self.setting.source.ignored_columns
        values = {name: value for name, value in record.values.items() if name not in ignored}
        if tokens.attachments:  # rewards get their files, and None for one that lay in the record
            values = {k: v for k, v in values.items() if k not in self._illustrator.columns_in([k])}
            values[COLUMN] = [each.file for _, each in sorted(tokens.attachments.items())]
        kept = Record(record.place, values | _as_given(prompt))
        labels = joined([NO_TARGET] * len(ids), [0])
        return Tokens(joined(ids, [0]), labels, record=kept, attachments=tokens.attachments)


def _question(values: dict[str, Any]) -> Conversation | None:
    [(column, value), *_] = values.items()
    if column in ("messages", "conversations"):
        turns = read_turns(parsed(value, column))
    else:
        turns = turns_in(value)
    if turns:
        return with_context(Conversation(turns), values)
    if column in ("messages", "conversations") or value == []:
        return None
    text = instruction_of(values) if column == "instruction" else text_of(value, column)
    question = Conversation([plain_turn("user", text)], needs_template=False)
    return with_context(question, values) if text.strip() else None


def _as_given(prompt: Example) -> dict[str, Any]:
    """`prompt` in the form that it came in, as TRL's reward functions expect."""
    if isinstance(prompt, Tokens):
        return {"prompt": prompt.ids.tolist()}
    if isinstance(prompt, Text):
        return {"prompt": prompt.text.replace(PICTURE, "<image>")}
    messages = [turn.message for turn in prompt.turns]
    if not prompt.needs_template and len(messages) == 1:
        return {"prompt": messages[0]["content"].replace(PICTURE, "<image>")}
    return {"prompt": [_with_parts(each) for each in messages]}


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    has_pictures = isinstance(content := message["content"], str) and PICTURE in content
    return message | {"content": as_parts(content)} if has_pictures else message
