"""What a form is: how records become tokenised examples."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from lightron_core.config.data import DatasetOptions, SourceOptions
from lightron_core.config.options import PluginChoice
from lightron_core.data.examples import Record, Tokens
from lightron_core.engine.component import Component
from lightron_core.engine.registry import Registry, fingerprint
from lightron_core.errors import LightronError, counted, error_at
from lightron_core.loading.source import ModelSource
from lightron_core.loading.tokenizer import Tokenizer
from lightron_core.model.objective import Objective
from lightron_core.model.tower import Processor
from lightron_core.remote import as_path
from lightron_core.textfile import open_text


@dataclass(frozen=True)
class FormSetting:
    """What a form is set up with."""

    tokenizer: Tokenizer | None
    """None for a model that has none."""
    source: SourceOptions = field(default_factory=SourceOptions)
    """For its `columns` and `ignored_columns`."""
    seq_length: int = 2048
    overlong: str = "truncate"
    """The core shortens an example of one document. A form does so for one of several."""
    chat_template: bool | str = True
    """Whether to use the tokenizer's template, or the text of another."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    objective: Objective = field(default_factory=lambda: Objective("", "objective", None))
    """Each example must have its `fields` and its number of documents."""
    processor: Processor | None = None
    """None unless the model's tower is built."""
    could_have_tower: bool = False
    """The model has one, whether it is built or not."""


class ColumnUse(NamedTuple):
    """What a form makes of a table's columns, so that a source reads no more than it must."""

    read: Sequence[str]
    """Examples are made of these."""
    required: Sequence[str]
    """Every row must have these."""
    checked: Sequence[str] = ()
    """These are not used, but the form looks at their values for a warning."""
    others: Sequence[str] = ()
    """These are not used, and the user has not said that they may be left out."""


class Findings:
    """What a form has met in the records so far."""

    def __init__(self) -> None:
        self.is_text = False
        """Some example went through the tokenizer, so checkpoints need its files."""
        self.is_chat = False
        """Some went through a chat template."""
        self.is_revised = False
        """An earlier `revision` of the form may have made other ids of some example."""
        self._warnings: dict[str, tuple[int, str]] = {}

    def warn(self, what: str, place: str, advice: str = "") -> None:
        """Each warning is shown once, with a count and its first place."""
        count, first = self._warnings.get(what, (0, f"{place}. {advice}" if advice else place))
        self._warnings[what] = count + 1, first

    def warnings(self) -> list[str]:
        return [
            f"{what}: in {counted(count, 'example')}, first at {place}"
            for what, (count, place) in self._warnings.items()
        ]

    def warnings_beyond(self, told: set[str]) -> list[str]:
        """Those of kinds that are not in `told`, to which they are added."""
        pairs = zip(self._warnings, self.warnings(), strict=True)
        new = [warning for kind, warning in pairs if kind not in told]
        told.update(self._warnings)
        return new

    def as_facts(self) -> dict[str, Any]:
        flags = {name: getattr(self, name) for name in ("is_text", "is_chat", "is_revised")}
        return flags | {"warnings": self.warnings()}


class Form(Component):
    """The base of every form. Most are simpler to write as a `Rewriter`."""

    documents = 1
    """In each of its examples. With more, `Tokens.fields[SIDE]` numbers them."""
    revision = 0
    """Raise it when you correct which tokens it makes, and set `findings.is_revised` where that
    matters. A run that began before then goes on with a warning, and is not refused.
    """
    reads_length = True
    """Its examples depend on the setting's `seq_length` and `overlong`, and so does the cache."""

    def set_up(self, setting: FormSetting) -> None:
        """Called once, before any other method."""
        self.setting, self.findings = setting, Findings()

    def use_of(self, columns: Collection[str]) -> ColumnUse | None:
        """None if it can make no example of these columns."""
        return ColumnUse(list(columns), list(columns))

    def complaint(self, columns: Collection[str]) -> str:
        """Why `use_of` gave None, and what the user can do."""
        return f"found the columns {', '.join(map(repr, columns)):.200}, not those of {self.name}"

    def encode(self, records: Sequence[Record]) -> Sequence[Tokens | None]:
        """Each record's example, or None for one that is empty. Raise for a bad one."""
        raise NotImplementedError

    def has_attachments(self, record: Record) -> bool:
        """At a glance. The first records decide whether the model's tower is built."""
        return False

    def key(self) -> list[Any]:
        """JSON that changes when its code or options do."""
        length = [self.setting.seq_length, self.setting.overlong] if self.reads_length else []
        return [*fingerprint(self), *length]

    def stop_tokens(self) -> list[str]:
        """Those with which its conversations end an answer. An export stops generating at them."""
        return []

    @classmethod
    def made_up_record(cls, ids: Callable[[int, int], list[int]]) -> dict[str, Any] | None:
        """For tests, if a record of `input_ids` will not do. `ids(least, most)` gives tokens."""
        return None


class Rewriter(Form):
    """A form that turns its own columns into those of the objective's usual form."""

    columns: ClassVar[Sequence[str]] = ()
    """Those that `rewrite` is given, whatever their case or `dataset.columns` name."""
    reads_length = False

    def rewrite(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Columns such as `text`, `messages` or `input_ids`. Raise LightronError for bad values."""
        raise NotImplementedError

    def set_up(self, setting: FormSetting) -> None:
        self.setting = setting
        renames = dict(setting.source.columns)
        self._wanted = {column: renames.pop(column, column) for column in self.columns}
        rest = replace(setting, source=setting.source.model_copy(update={"columns": renames}))
        self._usual = usual = make_form(setting.objective.example_form, rest, self.place)
        self.findings, self.documents = usual.findings, usual.documents
        self.revision = type(self).revision + usual.revision

    def use_of(self, columns: Collection[str]) -> ColumnUse | None:
        found = self._find(columns)
        return ColumnUse(list(columns), [*found.values()]) if found is not None else None

    def complaint(self, columns: Collection[str]) -> str:
        return f"{super().complaint(columns)}: {', '.join(map(repr, self._wanted.values()))}"

    def encode(self, records: Sequence[Record]) -> Sequence[Tokens | None]:
        return self._usual.encode([self._rewritten(record) for record in records])

    def has_attachments(self, record: Record) -> bool:
        return self._usual.has_attachments(self._rewritten(record))

    def key(self) -> list[Any]:
        return [*super().key(), *self._usual.key()]

    def stop_tokens(self) -> list[str]:
        return self._usual.stop_tokens()

    def _find(self, names: Collection[str]) -> dict[str, str] | None:
        """For each of its columns, which of `names` it is. None if one is missing."""
        by_lower_case = {str(name).strip().casefold(): name for name in names}
        found = {
            column: wanted if wanted in names else by_lower_case.get(wanted.casefold(), "")
            for column, wanted in self._wanted.items()
        }
        return found if all(found.values()) else None

    def _rewritten(self, record: Record) -> Record:
        if not record.values or not isinstance(record.values, Mapping):
            return record  # the usual form skips it, or says what is wrong
        others = dict(record.values)
        try:
            if (found := self._find(others)) is None:
                raise LightronError(self.complaint(others))
            own = self.rewrite({column: others.pop(name) for column, name in found.items()})
        except LightronError as error:
            raise error_at(record.place, error) from None
        for name in own.keys() & others.keys() - set(self.setting.source.ignored_columns):
            self.findings.warn(f"`{name}` is not used, as {self.name} makes its own", record.place)
        return record._replace(values=others | dict(own))


FORMS = Registry("lightron.forms", Form, "form")
_MAX_TEMPLATE = 1 << 20


def make_form(choice: PluginChoice | str, setting: FormSetting, place: str) -> Form:
    form, objective = FORMS.make(choice, place), setting.objective
    form.set_up(setting)
    if form.documents != objective.documents_per_example:
        raise form.error(
            f"an example of {form.name} has {counted(form.documents, 'document')}, and "
            f"{objective.name} needs {objective.documents_per_example}. Choose another form or "
            "objective."
        )
    return form


def setting_of(
    dataset: DatasetOptions, seq_length: int, model: ModelSource, objective: Objective
) -> FormSetting:
    """For a program's own examples. A source of a mixture replaces `source`."""
    template = dataset.chat_template
    if isinstance(template, str):
        with open_text(as_path(template)) as stream:
            text = stream.read(_MAX_TEMPLATE + 1)
        if len(text) > _MAX_TEMPLATE:
            raise error_at(template, f"a chat template may have {_MAX_TEMPLATE >> 20} MiB")
        template = text
    return FormSetting(
        model.tokenizer,
        dataset,
        seq_length,
        dataset.overlong,
        template,
        dataset.chat_template_kwargs,
        objective,
        None if model.has_tower is False else model.processor,
        model.processor is not None,
    )


def form_for(setting: FormSetting) -> Form:
    """The source's own, or else the objective's."""
    return make_form(setting.source.form or setting.objective.example_form, setting, "dataset.form")
