"""The keys of `dataset` and `eval`."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lightron_core.config.options import Options, PluginChoice, dotted, validate
from lightron_core.errors import LightronError

DEFAULT_SOURCE = "auto"
_COLUMNS = (
    *("text", "messages", "prompt", "completion", "input_ids", "labels"),
    *("chosen", "rejected", "images"),
)


class SourceOptions(Options):
    """Where examples come from."""

    name: str | list[str] | None = None
    """A file, glob, folder or URL, a list of them, a hub data set, or `builtin:python`."""
    source: PluginChoice | None = None
    """What reads it. By default the source that is named as its prefix or suffix, or `auto`."""
    form: PluginChoice | None = None
    """What makes examples of its records; by default the objective's form."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """The split of a hub data set or a folder; `train` by default."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    max_samples: PositiveInt | None = None
    """Use only this many examples from the start."""
    columns: dict[str, str] = {}
    """The data's own names for columns, as in `{prompt: question, completion: answer}`."""
    ignored_columns: list[str] = []
    """Columns to leave out without a warning."""
    text_unit: Literal["auto", "file", "paragraph", "line"] = "auto"
    """One example of a .txt file. `auto` is `file` under `concat` packing, else `line`."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252`. UTF-8, -16 and -32 are detected."""
    image_folder: str | None = None
    """Where the relative paths of pictures begin. By default that is the data file's folder."""
    fetch_images: bool = False
    """Download the pictures that records name by URL."""

    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in token files that have no header to say so."""
    separator_id: NonNegativeInt | None = None
    """In flat token files: the id that ends each document. Without it, a file is one document."""

    @field_validator("columns")
    @classmethod
    def _known_columns(cls, columns: dict[str, str], other: ValidationInfo) -> dict[str, str]:
        """A form that the config names may have other columns, and checks them itself."""
        if not other.data.get("form") and (unknown := [c for c in columns if c not in _COLUMNS]):
            raise ValueError(
                f"found {unknown[0]!r}, but it should be one of {', '.join(map(repr, _COLUMNS))}. "
                "These stand on the left, and your own names on the right"
            )
        return columns

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            name = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"{encoding!r} is no encoding that Python knows") from None
        return "utf-8-sig" if name == "utf-8" else name

    def for_given_records(self) -> "SourceOptions":
        """What also holds for records that have the usual columns, and come from no source."""
        return SourceOptions(image_folder=self.image_folder, fetch_images=self.fetch_images)

    @property
    def names(self) -> list[str]:
        return self.name if isinstance(self.name, list) else [str(self.name)]


class MixtureSource(SourceOptions):
    """One source of a mixture."""

    weight: PositiveFloat = 1.0
    """This source's share of the rows, relative to the others' weights."""


class DatasetOptions(SourceOptions):
    """The training data, and how it becomes rows."""

    mixture: list[MixtureSource] = []
    """Several sources instead of `name`, each with the keys above and a `weight`."""
    packing: Literal["concat", "whole", "none"] = "concat"
    """`concat`: end to end, cut into rows. `whole`: whole examples fitted in. `none`: one a row."""
    shuffle: bool = True
    """Order the rows anew each epoch. With `false` they come in file order."""
    overlong: Literal["truncate", "split", "drop", "error"] = "truncate"
    """What `whole` and `none` do with an example that is longer than a row."""
    cross_document: bool = False
    """Let packed examples attend to and predict each other."""
    chat_template: bool | str = True
    """`true`: the tokenizer's, if it has one. `false`: none. Or the path of a Jinja file."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the template, such as `enable_thinking`. A record's own column overrides."""
    num_workers: NonNegativeInt = 1
    """Threads that read the rows of later steps ahead of time."""
    streaming: bool = False
    """Read and tokenise while training runs, instead of before it."""
    lanes: PositiveInt = 16
    """A shuffled stream is read at up to this many places at once. Ranks share them out."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        fields = SourceOptions.model_fields
        given = [key for key, field in fields.items() if getattr(self, key) != field.default]
        if self.mixture and given:
            raise ValueError(f"with `mixture`, `{given[0]}` belongs in each of its items")
        of_files = set(given) - {"image_folder", "fetch_images"}
        needs_name = self.mixture or (of_files and not self.form)  # an Engine may take a form alone
        if needs_name and not all(source.name for source in self.sources):
            raise ValueError("`name` is required: a file, a hub data set or builtin:python")
        if self.packing == "concat" and self.overlong != "truncate":
            raise ValueError("`overlong` needs `packing: whole` or `none`; `concat` keeps it all")
        if self.packing == "none" and self.cross_document:
            raise ValueError("`cross_document` needs `packing: concat` or `whole`")
        if self.chat_template_kwargs and not self.chat_template:
            raise ValueError("`chat_template_kwargs` needs a `chat_template`")
        if self.lanes != type(self).model_fields["lanes"].default and not (
            self.streaming and self.shuffle
        ):
            raise ValueError("`lanes` needs `streaming: true` and `shuffle: true`")
        if self.streaming and any(source.max_samples for source in self.sources):
            raise ValueError("`max_samples` reads only the start anyway, so leave out `streaming`")
        return self

    @property
    def is_given(self) -> bool:
        return bool(self.name or self.mixture)

    @property
    def sources(self) -> list[MixtureSource]:
        own = self.model_dump(include=set(SourceOptions.model_fields))
        return self.mixture or [MixtureSource(**own)]


class EvalOptions(Options):
    """Validation: a loss on a held-out share or on another split or source, and tasks."""

    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep this share of the training examples, evenly spaced, for evaluation alone."""
    split: str | None = None
    """Evaluate on this split."""
    name: str | list[str] | None = None
    """Evaluate on this source, read with the training data's `columns`."""
    max_samples: PositiveInt | None = None
    """Evaluate on at most this many examples of each source."""
    tasks: list[PluginChoice] = []
    """What to measure besides the loss, or instead of it. Each is a name with its options."""
    interval: PositiveInt = 100
    """Steps between evaluations. There is one before the first step and one after the last."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.holdout and (self.split or self.name)) or not (self.has_data or self.tasks):
            raise ValueError("give either `holdout`, or `split` and/or `name`, or only `tasks`")
        if self.max_samples and not self.has_data:
            raise ValueError("`max_samples` is for the loss. Give each task its own")
        return self

    @property
    def has_data(self) -> bool:
        return bool(self.holdout or self.split or self.name)


def changed_data(dataset: DatasetOptions, changes: dict[str, Any], place: str) -> DatasetOptions:
    replaced = (
        {"mixture", *SourceOptions.model_fields} if {"name", "mixture"} & set(changes) else None
    )
    values = dataset.model_dump(exclude=replaced) | changes
    try:
        changed = validate(
            DatasetOptions, values, lambda path: f"{place}.{dotted(path)}".rstrip(".")
        )
    except LightronError as error:
        raise ValueError(str(error)) from None
    if changed.num_workers != dataset.num_workers:
        raise ValueError(f"{place}.num_workers: it is the same in all phases")
    return changed
