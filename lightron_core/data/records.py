"""A record as it stands in a source, and the example that its columns make."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lightron_core.config import Config
from lightron_core.data import unused
from lightron_core.data.examples import MASKS, Example, Numbers, make_example
from lightron_core.data.pairs import PROMPTS, SIDES, make_pair
from lightron_core.data.values import (
    TOO_DEEP,
    error_at,
    numbers_of,
    plain_name,
    truth_of,
    unused_column,
)
from lightron_core.errors import LightronError, suggest
from lightron_core.model.objective import OBJECTIVES, Objective

MAX_RECORD = 64 << 20
TOO_LONG = f"one record is past the limit of {MAX_RECORD >> 20} MiB"


class Record(NamedTuple):
    place: str
    values: Any
    """Its columns or, from a token file, its Tokens."""
    progress: int = 1
    opens: bool = True
    closes: bool = True
    """A long text file comes in parts, of which the first opens and the last closes it."""


_TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort", "documents")
_FOR_TEMPLATE = ("system", "tools", "chat_template_kwargs", *_TEMPLATE_ARGUMENTS)
# Columns that are read only to warn that the data is meant for another kind of training.
JUDGEMENTS = ("label", "kto_tag", "rejected", "rejected_response")
# The forms that a record can have, in order of preference: the columns needed, and those optional.
_FORMS = {
    ("input_ids",): ("labels", "attention_mask", *MASKS),
    ("messages",): (*_FOR_TEMPLATE, *JUDGEMENTS),
    ("conversations",): (*_FOR_TEMPLATE, *JUDGEMENTS),
    ("prompt", "completion"): ("history", *_FOR_TEMPLATE, *JUDGEMENTS),
    ("instruction", "output"): ("input", "history", *_FOR_TEMPLATE, *JUDGEMENTS),
    ("text",): (),
}
_PAIR_FORMS = {SIDES: (*PROMPTS, "history", *_FOR_TEMPLATE)}


@cache
def _for_pairs() -> str:
    names = [name for name, kind in OBJECTIVES.bundled().items() if kind.pairs]
    return f"set `objective: {names[0]}`" if names else "choose an objective that takes pairs"


class Columns:
    """Finds the columns that make an example, whatever their case."""

    def __init__(
        self, renamed: Mapping[Any, str], objective: Objective, ignored: Collection[str] = ()
    ) -> None:
        self._renamed, self._objective = renamed, objective
        self._ignored = set(map(plain_name, ignored))
        self._numbers = {column.name for column in objective.fields.values()}
        self._forms = {
            needed: (*optional, *self._numbers)
            for needed, optional in (_PAIR_FORMS if objective.pairs else _FORMS).items()
            if set(renamed) <= {*needed, *optional}
        }
        if not self._forms:
            raise LightronError(f"dataset.columns: no example has all of {', '.join(renamed)}.")
        self._learns_chosen = "chosen" in map(plain_name, renamed.values())
        self._others: dict[tuple[str, ...], list[str]] = {}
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

    def others(self, names: Collection[str], used: Collection[str]) -> list[str]:
        """Of `names`, those that are not `used`, and that the user has not waved through."""
        key = *names, "", *used
        if key not in self._others:
            if len(self._others) > 1000:
                self._others.clear()
            self._others[key] = [
                name
                for name in names
                if name not in used and plain_name(name) not in self._ignored
                if unused.is_for_pictures(name) or not unused.is_bookkeeping(name)
            ]
        return self._others[key]

    def _find(self, column: str, names: tuple[str, ...]) -> str | None:
        wanted = self._renamed.get(column, column)
        if plain_name(wanted) in self._ignored:
            return None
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
        if self._objective.pairs:
            default = Config.model_fields["objective"].default.name
            return (
                f"found the columns {found:.200}, but {self._objective.name} needs `chosen` and "
                f"`rejected`. Name yours in dataset.columns or, for single answers, set "
                f"`objective: {default}`"
            )
        if {"chosen", "rejected"} <= set(map(plain_name, names)):
            return (
                f"found the columns {found:.200}: this is preference data, so {_for_pairs()}. To "
                "learn the chosen answers alone, set dataset.columns to `{completion: chosen}` or "
                "`{messages: chosen}`"
            )
        return (
            f"found the columns {found:.200}, but an example needs `text`, `messages`, "
            "`prompt` and `completion`, or `input_ids`. Name yours in dataset.columns, as in "
            "`{prompt: question, completion: answer}`"
        )

    def example(
        self, record: Record, warn: Callable[[str, str], None]
    ) -> tuple[Example, Numbers] | None:
        """With its numbers for the objective's fields, or None if it is empty.

        `warn(what, place)` is told what of the record is left out.
        """
        try:
            if not isinstance(record.values, Mapping):
                raise LightronError(f"expected keys and values, found {record.values!r:.60}")
            if not record.values:
                return None
            if not (forms := self.forms_in(record.values)):
                raise LightronError(self.complaint(record.values))
            for form in forms:
                values = {column: record.values[name] for column, name in form.items()}
                own = {column: v for column, v in values.items() if column not in self._numbers}
                ends = record.opens, record.closes
                if example := make_pair(own) if self._objective.pairs else make_example(own, *ends):
                    for warning in self._left_out(record, form):
                        warn(warning, record.place)
                    return example, self._read_numbers(values)
            return None
        except (LightronError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else error
            raise error_at(record.place, cause) from None

    def _read_numbers(self, values: dict[str, Any]) -> Numbers:
        numbers = {}
        mask = values.get("attention_mask")
        for name, column in self._objective.fields.items():
            found = numbers_of(values.get(column.name), column.name)
            if found is None and column.required:
                raise LightronError(f"{self._objective.name} needs the column `{column.name}`")
            kept = numbers_of(mask, "attention_mask") if found is not None and found.ndim else None
            if found is not None and kept is not None and len(kept) == len(found):
                found = found[kept != 0]
            numbers[name] = np.array(np.nan, np.float32) if found is None else found
        return numbers

    def _left_out(self, record: Record, form: dict[str, str]) -> Iterator[str]:
        for name in self.others(record.values, form.values()):
            value = record.values[name]
            text = record.values[form["text"]] if "text" in form else None
            if unused.holds_picture(name, value) and not unused.only_illustrates(name, text):
                raise LightronError(
                    f"`{name}` holds a picture, and training is on text alone. To train on this "
                    f"text without its images, set `dataset.ignored_columns: [{name}]`"
                )
            is_weight = unused.is_for_weights(name) and not unused.is_empty(value)
            is_set_aside = self._learns_chosen and plain_name(name) in JUDGEMENTS
            if is_weight or (unused.holds_text(value) and not is_set_aside):
                yield unused_column(name)
        if not self._objective.pairs and (misuse := self._misuse(record, form)):
            yield misuse

    def _misuse(self, record: Record, form: dict[str, str]) -> str | None:
        """A warning, if `record` judges its answers in a way that training would ignore."""
        for column, name in form.items():
            value = record.values[name]
            if column in ("label", "kto_tag") and truth_of(value) is not None:
                return (
                    f"`{column}` marks answers as good or bad, as for KTO, but next-token "
                    "training learns the bad ones too"
                )
            if column in ("rejected", "rejected_response") and value and not self._learns_chosen:
                cause = f"this is preference data, whose `{column}` is ignored"
                return f"{cause} unless you {_for_pairs()}"
        return None
