"""A pair of answers to one prompt, from the forms in which preference data is stored."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from lightron_core import Config
from lightron_core.api import LightronError, error_at
from lightron_core.api.data import Cell, Record, Tokens, cut_before, part_of, shifted
from lightron_core.api.family import NO_TARGET
from lightron_core.api.learning import SIDE
from lightron_plugins.forms.columns import FOR_TEMPLATE, ByColumns, Layouts
from lightron_plugins.forms.encoding import joined
from lightron_plugins.forms.examples import (
    Conversation,
    Example,
    Text,
    end_of_prompt,
    instruction_of,
    is_message,
    opening_of,
    turns_in,
    with_context,
)
from lightron_plugins.forms.messages import Turn, decoded, plain_turn
from lightron_plugins.forms.unused import holds_text, is_empty
from lightron_plugins.forms.values import integers_of, shared_length, text_of, unused_column

SIDES = "chosen", "rejected"
PROMPTS = "conversations", "messages", "instruction", "prompt", "question", "query", "input"
"""The columns that may hold the prompt. The first that does is taken."""
_NO_PROMPT = "a pair has no prompt. If its column has another name, give that in dataset.columns"


@dataclass
class Pair:
    chosen: Example
    rejected: Example
    warnings: Sequence[str] = ()


class Pairs(ByColumns):
    """A `chosen` and a `rejected` answer to one prompt, as two documents of one example."""

    documents = 2
    layouts: ClassVar[Layouts] = {SIDES: (*PROMPTS, "history", *FOR_TEMPLATE)}

    def make_example(self, values: dict[str, Any], record: Record) -> Pair | None:
        return make_pair(values)

    def with_pictures(self, example: Any, illustrated: Callable[[Example], Example]) -> Any:
        return Pair(illustrated(example.chosen), illustrated(example.rejected), example.warnings)

    def what_is_needed(self, columns: Collection[str]) -> str:
        default = Config.model_fields["objective"].default.name
        return (
            f", but {self._objective.name} needs `chosen` and `rejected`. Name yours in "
            f"dataset.columns or, for single answers, set `objective: {default}`"
        )

    def encode_examples(self, examples: list[tuple[str, Any]]) -> list[Tokens]:
        sides = [(place, side) for place, pair in examples for side in (pair.chosen, pair.rejected)]
        encoded = self._encoder.encode(sides)
        done = []
        for number, (place, pair) in enumerate(examples):
            done.append(self._end_to_end(place, encoded[2 * number : 2 * number + 2]))
            self.findings.is_revised = True
            for warning in pair.warnings:
                self.findings.warn(warning, place)
        return done

    @classmethod
    def made_up_record(cls, ids: Callable[[int, int], list[int]]) -> dict[str, Any]:
        return {"prompt": ids(1, 5), "chosen": ids(1, 6), "rejected": ids(1, 6)}

    def _end_to_end(self, place: str, sides: list[Tokens]) -> Tokens:
        """A pair is one example, so that no packing parts it."""
        limit = self.setting.seq_length
        longest = max(len(side.ids) for side in sides)
        if longest > limit and self.setting.overlong in ("error", "split"):
            raise error_at(
                place,
                f"prompt and answer have {longest} tokens, and training.seq_length is {limit}. "
                "Raise it, or set dataset.overlong to truncate or drop",
            )
        if longest > limit:
            self.findings.warn(f"a pair is too long ({self.setting.overlong})", place)
            limit = 0 if self.setting.overlong == "drop" else limit
        sides = [part_of(side, 0, cut_before(side.attachments, limit, limit)) for side in sides]
        ids = [side.ids for side in sides]
        labels = [(side.ids if side.labels is None else side.labels).copy() for side in sides]
        labels[1][:1] = NO_TARGET  # it does not follow from the other answer
        if limit and any((each[1:] == NO_TARGET).all() for each in labels):
            # It would have the best reward that there is, wherever a mean is taken.
            self.findings.warn("a pair is left out, since one of its answers has no target", place)
            ids, labels = ([each[:0] for each in both] for both in (ids, labels))
        side_of = np.repeat(np.array([0, 1], dtype=np.float32), list(map(len, ids)))
        attached = sides[0].attachments | shifted(sides[1].attachments, len(ids[0]))
        return Tokens(joined(*ids), joined(*labels), fields={SIDE: side_of}, attachments=attached)


def make_pair(values: dict[str, Any]) -> Pair | None:
    """None if an answer is empty."""
    if (ids := _token_ids(values)) is not None:
        if not all(ids[1:]):
            return None
        return Pair(_token_answer(ids[0], ids[1]), _token_answer(ids[0], ids[2]))
    if values.get("instruction"):
        values = values | {"instruction": instruction_of(values), "input": None}
    given = [column for column in PROMPTS if not is_empty(values.get(column))]
    prompts = ((column, _prompt_in(values, column)) for column in given)
    column, prompt = next((each for each in prompts if each[1]), ("", []))
    stored = [_turns_of(values[side]) for side in SIDES]
    texts = [
        "" if turns else _text(values, side) for turns, side in zip(stored, SIDES, strict=True)
    ]
    if not all(turns or text.strip() for turns, text in zip(stored, texts, strict=True)):
        return None
    is_text = not any(stored) and not turns_in(values.get(column))
    if is_text and not prompt and not text_of(values.get("system"), "system"):
        return _whole_texts(texts)

    warnings = []
    if is_text and prompt and _repeat(question := prompt[0].message["content"], texts):
        texts = [text.removeprefix(question) for text in texts]
        warnings.append("both answers begin with the prompt, which is taken to stand there once")
    sides = [
        own or [plain_turn("assistant", text)] for own, text in zip(stored, texts, strict=True)
    ]
    if column in ("conversations", "messages"):
        prompt = _unanswered(prompt, sides)
    context, answers = _apart(prompt, sides)
    if not any(turn.role == "user" for turn in context + answers[0]):
        warnings.append(_NO_PROMPT)
    said = [turn.message["content"] for turn in context + answers[0] + answers[1]]
    warnings += [unused_column(name) for name in given if _says_more(values, name, said)]
    chosen, rejected = (_side(context, each, not is_text, values) for each in answers)
    return Pair(chosen, rejected, warnings)


def _turns_of(side: Any) -> list[Turn]:
    """A side may be a single turn. Text has none."""
    return turns_in([message] if is_message(message := decoded(side)) else side)


def _text(values: dict[str, Any], side: str) -> str:
    return "" if values[side] == [] else text_of(values[side], side)


def _prompt_in(values: dict[str, Any], column: str) -> list[Turn]:
    if turns := turns_in(values.get(column)):
        return turns
    text = text_of(values.get(column) or None, column)
    return [plain_turn("user", text)] if text.strip() else []


def _says_more(values: dict[str, Any], column: str, said: list[Any]) -> bool:
    """Whether a column that might have been the prompt holds text that the pair lacks."""
    try:
        turns = _prompt_in(values, column)
    except LightronError:
        return holds_text(values[column])
    return any(turn.message["content"] not in said for turn in turns if turn.role != "assistant")


def _token_ids(values: dict[str, Any]) -> list[list[int]] | None:
    """The prompt and both answers. Only in a table, which has no lists, is the text "[1]" ids."""
    stored = [values.get("prompt") or [], *(values[side] for side in SIDES)]
    lists = [decoded(each) if isinstance(each, Cell) else each for each in stored]
    if not all(isinstance(each, list) for each in lists) or not any(lists[1:]):
        return None
    if isinstance(stored[1], Cell) and not lists[0] and any(map(values.get, PROMPTS)):
        return None
    return lists if all(isinstance(x, int | float) for each in lists for x in each[:1]) else None


def _token_answer(prompt: list[int], answer: list[int]) -> Tokens:
    first, second = integers_of(prompt, "prompt"), integers_of(answer, "chosen")
    assert first is not None and second is not None
    labels = np.concatenate([np.full_like(first, NO_TARGET), second])
    return Tokens(np.concatenate([first, second]), labels)


def _whole_texts(texts: list[str]) -> Pair:
    """Each begins with the prompt: all that they share or, as in hh-rlhf, up to `Assistant:`."""
    shared = texts[0][: shared_length(*texts)]
    # Otherwise it ends with a word or a sign, so that neither answer begins within a word.
    found = re.match(r"(?is).*\bassistant:", shared) or re.match(
        r"(?s).*(\w(?=\s)|[^\w\s])", shared
    )
    prompt = found[0] if found else ""
    chosen, rejected = (Text(text, True, True, prompt) for text in texts)
    return Pair(chosen, rejected, [] if len(prompt.split()) > 1 else [_NO_PROMPT])


def _repeat(prompt: str, texts: list[str]) -> bool:
    """A single word, such as a greeting, may well be repeated by both answers."""
    return len(prompt.split()) > 1 and all(
        text.startswith(prompt) and text != prompt for text in texts
    )


def _unanswered(conversation: list[Turn], sides: list[list[Turn]]) -> list[Turn]:
    """A finished conversation may stand beside the pair. Its answer is no part of the prompt."""
    goes_on = sides[0][0].role == "user" and sides[0][0].message not in [
        t.message for t in conversation
    ]
    if conversation[-1].role != "assistant" or goes_on:
        return conversation
    for side in sides:
        if [turn.message for turn in conversation[-len(side) :]] == [t.message for t in side]:
            return conversation[: -len(side)]
    return conversation[:-1]


def _apart(prompt: list[Turn], sides: list[list[Turn]]) -> tuple[list[Turn], list[list[Turn]]]:
    """The context and each answer. The sides may repeat the prompt, or go on from it."""
    first = sides[0][0].role
    starts_anew = first == "system" or (first == "user" and prompt and prompt[-1].role == "user")
    if end_of_prompt(prompt, sides[0]) is not None or starts_anew:
        prompt = opening_of(prompt, sides[0])
    shared = shared_length(*([(t.message, t.pictures) for t in side[:-1]] for side in sides))
    return prompt + sides[0][:shared], [turns[shared:] for turns in sides]


def _side(
    context: list[Turn], answer: list[Turn], needs_template: bool, values: dict[str, Any]
) -> Conversation:
    talk = with_context(Conversation(context + answer, needs_template=needs_template), values)
    unlearned = [replace(turn, learned=False) for turn in talk.turns[: -len(answer)]]
    return replace(talk, turns=unlearned + answer)
