"""The forms whose examples are one document each."""

from collections.abc import Collection
from functools import cache
from typing import Any, ClassVar

from lightron_core.api.data import Record
from lightron_core.api.learning import OBJECTIVES
from lightron_plugins.forms.columns import FOR_TEMPLATE, JUDGEMENTS, ByColumns, Layouts
from lightron_plugins.forms.examples import MASKS, Example, make_example
from lightron_plugins.forms.values import plain_name, truth_of

_OF_CONVERSATIONS = *FOR_TEMPLATE, *JUDGEMENTS


class _Single(ByColumns):
    needs: ClassVar[str]

    def make_example(self, values: dict[str, Any], record: Record) -> Example | None:
        return make_example(values, record.opens, record.closes)

    def what_is_needed(self, columns: Collection[str]) -> str:
        if {"chosen", "rejected"} <= set(map(plain_name, columns)):
            return (
                f": this is preference data, so {_for_pairs()}. To learn the chosen answers alone, "
                "set dataset.columns to `{completion: chosen}` or `{messages: chosen}`"
            )
        return (
            f", but an example needs {self.needs}. Name yours in dataset.columns, as in "
            "`{prompt: question, completion: answer}`"
        )

    def misuse(self, record: Record, layout: dict[str, str]) -> str | None:
        for column, name in layout.items():
            value = record.values[name]
            is_unused = column not in self._numbers
            if column in ("label", "kto_tag") and is_unused and truth_of(value) is not None:
                return (
                    f"`{column}` marks answers as good or bad, as for KTO, but next-token "
                    "training learns the bad ones too"
                )
            if column in ("rejected", "rejected_response") and value and not self._learns_chosen:
                cause = f"this is preference data, whose `{column}` is ignored"
                return f"{cause} unless you {_for_pairs()}"
        return None


class Ids(_Single):
    """`input_ids` as they are, with optional `labels` or masks."""

    needs = "`input_ids`"
    layouts: ClassVar[Layouts] = {("input_ids",): ("labels", "attention_mask", *MASKS)}


class Chat(_Single):
    """Conversations, or a prompt and its completion. Only the answers are learned."""

    needs = "`messages`, or `prompt` and `completion`"
    layouts: ClassVar[Layouts] = {
        ("messages",): _OF_CONVERSATIONS,
        ("conversations",): _OF_CONVERSATIONS,
        ("prompt", "completion"): ("history", *_OF_CONVERSATIONS),
        ("instruction", "output"): ("input", "history", *_OF_CONVERSATIONS),
    }


class PlainText(_Single):
    """`text`, all of which is learned."""

    needs = "`text`"
    layouts: ClassVar[Layouts] = {("text",): ()}


class Auto(_Single):
    """For each record, the first of `ids`, `chat` and `text` whose columns it has."""

    needs = "`text`, `messages`, `prompt` and `completion`, or `input_ids`"
    layouts: ClassVar[Layouts] = {**Ids.layouts, **Chat.layouts, **PlainText.layouts}


@cache
def _for_pairs() -> str:
    names = [name for name, kind in OBJECTIVES.bundled().items() if kind.example_form == "pairs"]
    return f"set `objective: {names[0]}`" if names else "choose an objective that takes pairs"
