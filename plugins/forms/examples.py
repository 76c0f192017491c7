"""The kinds of example, and how the columns of a record make one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightron_core.api import LightronError
from lightron_core.api.data import Attachment, Tokens
from lightron_core.api.family import NO_TARGET
from lightron_plugins.forms.messages import Turn, decoded, plain_turn, read_turns
from lightron_plugins.forms.values import (
    check_nesting,
    integers_of,
    parsed,
    plain_name,
    text_of,
    truth_of,
)

MASKS = ("completion_mask", "assistant_masks")
Numbers = dict[str, np.ndarray]


@dataclass
class Text:
    text: str
    opens: bool
    closes: bool
    prompt: str = ""
    """Its beginning, which is not learned."""
    pictures: list[Attachment] = field(default_factory=list)


@dataclass
class Conversation:
    turns: list[Turn]
    tools: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    needs_template: bool = True
    """False for a prompt and its completion, which can also be joined as they are."""
    has_history: bool = False
    is_corrected: bool = False
    """Whether an earlier revision read its record otherwise."""
    pictures: list[Attachment] = field(default_factory=list)
    """Those that its turns have places for, in order."""


Example = Text | Conversation | Tokens


def make_example(values: dict[str, Any], opens: bool = True, closes: bool = True) -> Example | None:
    """`values` has the columns of one form, by their usual names. None if it is empty."""
    if "input_ids" in values:
        return _tokens(values)
    if "text" in values:
        text = text_of(values["text"], "text")
        is_part = not (opens and closes)
        return Text(text, opens, closes) if text.strip() or is_part else None
    conversation = _exchange(values)
    return conversation and with_context(conversation, values)


def with_context(conversation: Conversation, values: dict[str, Any]) -> Conversation:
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
        prompt = instruction_of(values)
        answer = values["output"]
    else:
        prompt, answer = values["prompt"], values["completion"]
    before, after = turns_in(prompt), turns_in(answer)
    if not after and not (completion := text_of(answer, "completion")).strip():
        return None
    prompt_turns = before or [plain_turn("user", text_of(prompt, "prompt"))]
    if (end := end_of_prompt(prompt_turns, after)) is not None:
        context = [
            replace(turn, learned=False) for turn in opening_of(prompt_turns, after) + after[:end]
        ]
        return Conversation(context + after[end:], is_corrected=True)
    return Conversation(
        [
            *(replace(turn, learned=False) for turn in before),
            *([] if before else [plain_turn("user", text_of(prompt, "prompt"))]),
            *(after or [plain_turn("assistant", completion)]),
        ],
        needs_template=bool(before or after),
    )


def end_of_prompt(prompt: list[Turn], answer: list[Turn]) -> int | None:
    """If `answer` is a whole conversation that repeats `prompt`: how many of its turns do so."""
    said = [(turn.role, turn.message["content"]) for turn in answer[:-1]]
    own = [(turn.role, turn.message["content"]) for turn in prompt if turn.role != "system"]
    starts = (n for n in range(len(said)) if own and said[n : n + len(own)] == own)
    return next((start + len(own) for start in starts), None)


def opening_of(prompt: list[Turn], whole: list[Turn]) -> list[Turn]:
    """The prompt's system turn, unless the whole conversation has one itself."""
    return prompt[:1] if prompt and prompt[0].role == "system" != whole[0].role else []


def turns_in(value: Any) -> list[Turn]:
    """The turns of a prompt or completion, which a table holds as JSON. Text has none."""
    if isinstance(value, list):
        return read_turns(value)
    items = decoded(value)
    return read_turns(items) if isinstance(items, list) and all(map(is_message, items)) else []


def is_message(item: Any) -> bool:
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
    for column in MASKS:
        if (learned := arrays.get(column)) is not None:
            labels = np.where(learned != 0, ids if labels is None else labels, NO_TARGET)
    if (real := arrays.get("attention_mask")) is not None:
        ids = ids[real != 0]
        labels = None if labels is None else labels[real != 0]
    return Tokens(ids, labels) if len(ids) else None


def instruction_of(values: Mapping[str, Any]) -> str:
    parts = (text_of(values.get(column), column) for column in ("instruction", "input"))
    return "\n\n".join(filter(None, parts))
