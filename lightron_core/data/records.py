"""A record as it stands in a source, and the example that its columns make."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lightron_core.data.messages import Turn, decoded, plain_turn, read_turns
from lightron_core.data.values import (
    TOO_DEEP,
    check_nesting,
    error_at,
    integers_of,
    parsed,
    plain_name,
    text_of,
    truth_of,
)
from lightron_core.engine.batch import NO_TARGET
from lightron_core.errors import LightronError, suggest

MAX_RECORD = 64 << 20
TOO_LONG = f"one record is past the limit of {MAX_RECORD >> 20} MiB"


class Record(NamedTuple):
    place: str
    values: Mapping[str, Any]
    progress: int = 1
    opens: bool = True
    closes: bool = True
    """A long text file comes in parts, of which the first opens and the last closes it."""


@dataclass
class Text:
    text: str
    opens: bool
    closes: bool


@dataclass
class Conversation:
    turns: list[Turn]
    tools: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    needs_template: bool = True
    """False for a prompt and its completion, which can also be joined as they are."""
    has_history: bool = False


@dataclass
class Tokens:
    ids: np.ndarray
    labels: np.ndarray | None = None
    joins: bool = False
    """Whether it goes on from the example before, as a part of the same text."""


Example = Text | Conversation | Tokens

_MASKS = ("completion_mask", "assistant_masks")
_TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort", "documents")
_FOR_TEMPLATE = ("system", "tools", "chat_template_kwargs", *_TEMPLATE_ARGUMENTS)
# Columns that are read only to warn that the data is meant for another kind of training.
JUDGEMENTS = ("label", "kto_tag", "rejected", "rejected_response")
# The forms that a record can have, in order of preference: the columns needed, and those optional.
_FORMS = {
    ("input_ids",): ("labels", "attention_mask", *_MASKS),
    ("messages",): (*_FOR_TEMPLATE, *JUDGEMENTS),
    ("conversations",): (*_FOR_TEMPLATE, *JUDGEMENTS),
    ("prompt", "completion"): ("history", *_FOR_TEMPLATE, *JUDGEMENTS),
    ("instruction", "output"): ("input", "history", *_FOR_TEMPLATE, *JUDGEMENTS),
    ("text",): (),
}


class Columns:
    """Finds the columns that make an example, whatever their case, and ignores the rest."""

    def __init__(self, renamed: Mapping[Any, str]) -> None:
        self._renamed = renamed
        self._forms = {
            needed: optional
            for needed, optional in _FORMS.items()
            if set(renamed) <= {*needed, *optional}
        }
        if not self._forms:
            raise LightronError(f"dataset.columns: no example has all of {', '.join(renamed)}.")
        self._known: dict[tuple[str, ...], list[dict[str, str]]] = {}

    def forms_in(self, names: Collection[str]) -> list[dict[str, str]]:
        """For each form that `names` allow: the name of each of its columns."""
        key = tuple(names)
        if key not in self._known:
            if len(self._known) > 1000:
                self._known.clear()
            found = [
                (needed, {c: name for c in needed + optional if (name := self._find(c, key))})
                for needed, optional in self._forms.items()
            ]
            self._known[key] = [
                form for needed, form in found if {*needed, *self._renamed} <= set(form)
            ]
        return self._known[key]

    def _find(self, column: str, names: tuple[str, ...]) -> str | None:
        wanted = self._renamed.get(column, column)
        matches = [n for n in names if n == wanted] or [
            n for n in names if plain_name(n) == plain_name(wanted)
        ]
        if len(matches) > 1:
            raise LightronError(
                f"the columns {matches[0]!r} and {matches[1]!r} could both be meant"
            )
        return matches[0] if matches else None

    def complaint(self, names: Collection[str]) -> str:
        for column, name in self._renamed.items():
            if not self._find(column, tuple(names)):
                return f"dataset.columns names {name!r}, which is not here. {suggest(name, names)}"
        found = ", ".join(map(repr, names))
        if {"chosen", "rejected"} <= set(map(plain_name, names)):
            return (
                f"found the columns {found:.200}: this is preference data, and next-token "
                "training cannot learn from `rejected`. To train on the chosen answers alone, set "
                "dataset.columns to `{prompt: prompt, completion: chosen}` or `{messages: chosen}`"
            )
        return (
            f"found the columns {found:.200}, but an example needs `text`, `messages`, "
            "`prompt` and `completion`, or `input_ids`. Name yours in dataset.columns, as in "
            "`{prompt: question, completion: answer}`"
        )

    def example(self, record: Record) -> Example | None:
        """None for an empty one."""
        try:
            if not isinstance(record.values, Mapping):
                raise LightronError(f"expected keys and values, found {record.values!r:.60}")
            if not record.values:
                return None
            if not (forms := self.forms_in(record.values)):
                raise LightronError(self.complaint(record.values))
            for form in forms:
                values = {column: record.values[name] for column, name in form.items()}
                if example := _example(values, record):
                    return example
            return None
        except (LightronError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else error
            raise error_at(record.place, cause) from None

    def misuse(self, record: Record) -> str | None:
        """A warning, if `record` judges its answers in a way that training would ignore."""
        for form in self.forms_in(record.values)[:1]:
            judged = {c: record.values[name] for c, name in form.items() if c in JUDGEMENTS}
            for column, value in judged.items():
                if column in ("label", "kto_tag") and truth_of(value) is not None:
                    return (
                        f"`{column}` marks answers as good or bad, as for KTO, but next-token "
                        "training learns the bad ones too"
                    )
                is_deliberate = "chosen" in map(plain_name, self._renamed.values())
                if column.startswith("rejected") and value and not is_deliberate:
                    return f"this is preference data, and next-token training ignores `{column}`"
        return None


def _example(values: dict[str, Any], record: Record) -> Example | None:
    if "input_ids" in values:
        return _tokens(values)
    if "text" in values:
        text = text_of(values["text"], "text")
        is_part = not (record.opens and record.closes)
        return Text(text, record.opens, record.closes) if text.strip() or is_part else None
    if not (conversation := _exchange(values)):
        return None
    history = _history(parsed(values.get("history"), "history"))
    turns = history + conversation.turns
    opening = plain_turn("system", text_of(values.get("system"), "system"))
    if opening.message["content"] and turns[0].message != opening.message:
        turns = [opening, *turns]
    tools = parsed(values.get("tools"), "tools") or None
    tools = list(map(decoded, tools)) if isinstance(tools, list) else tools
    check_nesting(tools)
    arguments = _template_arguments(values)
    return replace(
        conversation, turns=turns, tools=tools, arguments=arguments, has_history=bool(history)
    )


def _exchange(values: dict[str, Any]) -> Conversation | None:
    """The turns of a record's main columns."""
    for column in ("messages", "conversations"):
        if column in values:
            turns = read_turns(parsed(values[column], column))
            return Conversation(turns) if turns else None
    if "instruction" in values:
        parts = (text_of(values.get(column), column) for column in ("instruction", "input"))
        prompt, answer = "\n\n".join(filter(None, parts)), values["output"]
    else:
        prompt, answer = values["prompt"], values["completion"]
    before, after = _turns_in(prompt), _turns_in(answer)
    if not after and not (completion := text_of(answer, "completion")).strip():
        return None
    return Conversation(
        [
            *(replace(turn, learned=False) for turn in before),
            *([] if before else [plain_turn("user", text_of(prompt, "prompt"))]),
            *(after or [plain_turn("assistant", completion)]),
        ],
        needs_template=bool(before or after),
    )


def _turns_in(value: Any) -> list[Turn]:
    """The turns of a prompt or completion, which a table holds as JSON. Text has none."""
    if isinstance(value, list):
        return read_turns(value)
    items = decoded(value)
    return read_turns(items) if isinstance(items, list) and all(map(_is_message, items)) else []


def _is_message(item: Any) -> bool:
    keys = set(map(plain_name, item)) if isinstance(item, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and bool({"content", "tool_calls"} & keys))


def _history(pairs: Any) -> list[Turn]:
    """Alpaca's earlier questions and answers."""
    if not pairs:
        return []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        if isinstance(pairs, list) and all(isinstance(pair, dict) for pair in pairs):
            return read_turns(pairs)
        raise LightronError(f"`history` must be a list of [question, answer], found {pairs!r:.60}")
    return [
        plain_turn(role, text_of(text, "history"))
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _template_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    column = "chat_template_kwargs"
    arguments = parsed(values.get(column), column, "an object") or {}
    if not isinstance(arguments, dict):
        raise LightronError(f"`{column}` must be an object, found {arguments!r:.60}")
    own_columns = {
        "enable_thinking": truth_of(values.get("enable_thinking")),
        "reasoning_effort": text_of(values.get("reasoning_effort"), "reasoning_effort") or None,
        "documents": decoded(values.get("documents")),
    }
    if not isinstance(own_columns["documents"], list) or not all(
        isinstance(document, dict) for document in own_columns["documents"]
    ):
        del own_columns["documents"]  # not transformers' form, so a column with another meaning
    arguments = {k: v for k, v in (*own_columns.items(), *arguments.items()) if v not in (None, [])}
    check_nesting(arguments)
    return arguments


def _tokens(values: Mapping[str, Any]) -> Tokens | None:
    arrays = {column: integers_of(value, column) for column, value in values.items()}
    if (ids := arrays["input_ids"]) is None:
        return None
    for column, array in arrays.items():
        if array is not None and len(array) != len(ids):
            raise LightronError(
                f"`{column}` has {len(array)} items, but `input_ids` has {len(ids)}"
            )
    labels = arrays.get("labels")
    for column in _MASKS:
        if (learned := arrays.get(column)) is not None:
            labels = np.where(learned != 0, ids if labels is None else labels, NO_TARGET)
    if (real := arrays.get("attention_mask")) is not None:
        ids, labels = ids[real != 0], None if labels is None else labels[real != 0]
    return Tokens(ids, labels) if len(ids) else None
