"""Finds the columns of a record that make an example, and reports those that it leaves out."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np

from lightron_core.api import TOO_DEEP, LightronError, error_at, suggest
from lightron_core.api.data import FORMS, ColumnUse, Form, FormSetting, Record, Rewriter, Tokens
from lightron_plugins.forms import unused
from lightron_plugins.forms.encoding import Encoder
from lightron_plugins.forms.examples import Example, Numbers
from lightron_plugins.forms.pictures import COLUMN, Illustrator, why_unread
from lightron_plugins.forms.values import numbers_of, plain_name, truth_of, unused_column

_TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort", "documents")
FOR_TEMPLATE = ("system", "tools", "chat_template_kwargs", *_TEMPLATE_ARGUMENTS)
# Columns that are read only to warn that the data is meant for another kind of training.
JUDGEMENTS = ("label", "kto_tag", "rejected", "rejected_response")


Layouts = Mapping[tuple[str, ...], tuple[str, ...]]
"""The sets of columns that make an example, the preferred first, each with its optional ones."""
_OPTIONAL_CELLS = *JUDGEMENTS, "question", "query"  # a table's row may end before them


class ByColumns(Form):
    """A form that finds its columns whatever their case, or under the names that a config gives."""

    revision = 3
    layouts: ClassVar[Layouts]
    hands_on_columns = False
    """Its examples keep their records, so no column but a picture's is lost."""

    def make_example(self, values: dict[str, Any], record: Record) -> Any:
        """`values` has the columns of one layout, by their usual names. None if it is empty."""
        raise NotImplementedError

    def encode_examples(self, examples: list[tuple[str, Any]]) -> list[Tokens]:
        return self._encoder.encode(examples)

    def with_pictures(self, example: Any, illustrated: Callable[[Example], Example]) -> Any:
        """What `make_example` gave, with each of its documents `illustrated`."""
        return illustrated(example)

    def what_is_needed(self, columns: Collection[str]) -> str:
        """The end of a sentence that lists `columns`, of which it can make no example."""
        raise NotImplementedError

    def misuse(self, record: Record, layout: dict[str, str]) -> str | None:
        """A warning, if the record seems to be meant for another kind of training."""
        return None

    def set_up(self, setting: FormSetting) -> None:
        super().set_up(setting)
        self.reads_length = self.documents > 1  # the core shortens an example of one
        self._encoder = Encoder(setting, self.findings)
        self._objective = setting.objective
        self._illustrator = Illustrator(setting, self.findings)
        given = setting.source.columns.items()
        self._renamed: Mapping[Any, str] = {ours: name for ours, name in given if ours != COLUMN}
        self._ignored = set(map(plain_name, setting.source.ignored_columns))
        self._numbers = {column.name for column in setting.objective.fields.values()}
        self._layouts = {
            needed: (*optional, *self._numbers)
            for needed, optional in self.layouts.items()
            if set(self._renamed) <= {*needed, *optional}
        }
        if not self._layouts:
            renamed = ", ".join(self._renamed)
            raise LightronError(f"dataset.columns: no example has all of {renamed}.")
        self._learns_chosen = "chosen" in map(plain_name, self._renamed.values())
        self._layouts_in = lru_cache(1000)(self._find_layouts)
        self._others = lru_cache(1000)(self._find_others)

    def use_of(self, columns: Collection[str]) -> ColumnUse | None:
        if not (layouts := self._layouts_in(tuple(columns))):
            return None
        read = sorted({name for layout in layouts for name in layout.values()})
        read += self._illustrator.columns_in(list(columns))
        required = [name for column, name in layouts[0].items() if column not in _OPTIONAL_CELLS]
        others = self._others(tuple(columns), tuple(read))
        checked = [n for n in others if unused.is_for_pictures(n) or unused.is_for_weights(n)]
        return ColumnUse(read, required, checked, others)

    def complaint(self, columns: Collection[str]) -> str:
        for column, name in self._renamed.items():
            if not self._find(column, tuple(columns)):
                return (
                    f"dataset.columns names {name!r}, which is not here. {suggest(name, columns)}"
                )
        found = f"found the columns {', '.join(map(repr, columns)):.200}"
        for other in FORMS.working():
            own = set(map(plain_name, other.columns)) if isinstance(other, Rewriter) else None
            if own and own <= set(map(plain_name, columns)):
                return f"{found}, which {other.name} reads. Set `dataset.form: {other.name}`"
        return found + self.what_is_needed(columns)

    def encode(self, records: Sequence[Record]) -> list[Tokens | None]:
        pictured = enumerate(zip(records, self._listed_pictures(records), strict=True))
        found = {n: each for n, arguments in pictured if (each := self._example(*arguments))}
        examples = [(records[number].place, example) for number, (example, _) in found.items()]
        encoded = dict(zip(found, self.encode_examples(examples), strict=True))
        for number, tokens in encoded.items():
            _add_fields(tokens, found[number][1], records[number].place)
        return [encoded.get(number) for number in range(len(records))]

    def has_attachments(self, record: Record) -> bool:
        return self._illustrator.has_pictures(record)

    def stop_tokens(self) -> list[str]:
        return self._encoder.stop_tokens()

    def _listed_pictures(self, records: Sequence[Record]) -> list[Any]:
        """For each record, those of its own column. Their files are read side by side."""

        def read(record: Record) -> Any:
            try:
                return self._illustrator.read_listed(record)
            except LightronError as error:
                raise error_at(record.place, error) from None

        if not self.setting.processor:
            return [()] * len(records)
        with ThreadPoolExecutor() as pool:
            return list(pool.map(read, records))

    def _find_layouts(self, names: tuple[str, ...]) -> list[dict[str, str]]:
        """For each layout that `names` allow: the name of each of its columns."""
        found = [
            (needed, {c: name for c in needed + optional if (name := self._find(c, names))})
            for needed, optional in self._layouts.items()
        ]
        return [layout for needed, layout in found if {*needed, *self._renamed} <= set(layout)]

    def _find_others(self, names: tuple[str, ...], used: tuple[str, ...]) -> list[str]:
        """Of `names`, those that are not `used`, and that the user has not waved through."""
        return [
            name
            for name in names
            if name not in (*used, *self._illustrator.columns_in(names))
            if plain_name(name) not in self._ignored
            if unused.is_for_pictures(name) or not unused.is_bookkeeping(name)
        ]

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

    def _example(self, record: Record, pictures: Any) -> tuple[Any, Numbers] | None:
        """With its numbers for the objective's fields, or None if it is empty."""
        try:
            if not isinstance(record.values, Mapping):
                raise LightronError(f"expected keys and values, found {record.values!r:.60}")
            if not record.values:
                return None
            if not (layouts := self._layouts_in(tuple(record.values))):
                raise LightronError(self.complaint(record.values))
            for layout in layouts:
                values = {column: record.values[name] for column, name in layout.items()}
                own = {column: v for column, v in values.items() if column not in self._numbers}
                if example := self.make_example(own, record):
                    for warning in self._left_out(record, layout):
                        self.findings.warn(warning, record.place)
                    place = partial(self._illustrator.illustrated, record=record, listed=pictures)
                    return self.with_pictures(example, place), self._read_numbers(values)
            return None
        except (LightronError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else error
            raise error_at(record.place, cause) from None

    def _read_numbers(self, values: dict[str, Any]) -> Numbers:
        numbers = {}
        mask = values.get("attention_mask")
        for name, column in self._objective.fields.items():
            value = values.get(column.name)
            if column.is_boolean and value is not None and truth_of(value) is None:
                raise LightronError(f"`{column.name}` must be true or false, found {value!r:.60}")
            found = numbers_of(value, column.name)
            if found is None and column.required:
                raise LightronError(f"{self._objective.name} needs the column `{column.name}`")
            kept = numbers_of(mask, "attention_mask") if found is not None and found.ndim else None
            if found is not None and kept is not None and len(kept) == len(found):
                found = found[kept != 0]
            numbers[name] = np.array(np.nan, np.float32) if found is None else found
        return numbers

    def _left_out(self, record: Record, layout: dict[str, str]) -> Iterator[str]:
        for name in self._others(tuple(record.values), tuple(layout.values())):
            value = record.values[name]
            text = record.values[layout["text"]] if "text" in layout else None
            is_medium = unused.holds_picture(name, value)
            # A text model may well learn a recording's transcript.
            if unused.other_medium(name) and unused.holds_file(value):
                is_medium |= bool(self.setting.processor) or "<audio>" in repr(record.values)
            if is_medium and not unused.only_illustrates(name, text):
                raise LightronError(
                    f"`{name}` holds {self._why_unread(name)}. To train on this text without "
                    f"it, set `dataset.ignored_columns: [{name}]`"
                )
            is_weight = unused.is_for_weights(name) and not unused.is_empty(value)
            is_set_aside = self._learns_chosen and plain_name(name) in JUDGEMENTS
            is_lost = is_weight or (unused.holds_text(value) and not is_set_aside)
            if is_lost and not self.hands_on_columns:
                yield unused_column(name)
        if misuse := self.misuse(record, layout):
            yield misuse

    def _why_unread(self, column: str) -> str:
        if medium := unused.other_medium(column):
            return f"{medium}, which Lightron does not train on"
        if self.setting.could_have_tower and plain_name(column) not in (COLUMN, "image"):
            return f"a picture. To read it, set `dataset.columns: {{{COLUMN}: {column}}}`"
        return f"a picture, and {why_unread(self.setting)}"


def _add_fields(tokens: Tokens, numbers: Numbers, place: str) -> None:
    for name, values in numbers.items():
        if values.ndim and len(values) != len(tokens.ids):
            raise error_at(
                place, f"`{name}` has {len(values)} numbers for {len(tokens.ids)} tokens"
            )
        tokens.fields[name] = np.broadcast_to(values, tokens.ids.shape)
