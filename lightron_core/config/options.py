"""The base of every group of options, and readable messages for what fails its validation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from lightron_core.errors import LightronError, suggest

KeyPath = tuple[str | int, ...]


class Options(BaseModel):
    """Typed options. An unknown key is an error, and a field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError(f"true and false mean nothing here, found {str(value).lower()}")
        return value


OptionsT = TypeVar("OptionsT", bound=Options)


def dotted(path: Sequence[str | int]) -> str:
    return "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in path).lstrip(".")


def validate(
    model: type[OptionsT], values: Mapping[str, Any], place: str | Callable[[KeyPath], str]
) -> OptionsT:
    """Build `model` from `values`, or raise one error with a line for each mistake.

    `place` says where the values stand or, as a function, where a path of keys does.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        mistakes = error.errors()
    # A misspelt key also leaves the right one missing; the spelling is the news.
    mistakes = [m for m in mistakes if m["type"] == "extra_forbidden"] or mistakes
    lines: dict[KeyPath, str] = {}
    for mistake in mistakes:
        path, section = _follow(model, mistake["loc"])
        where = place(path) if callable(place) else f"{place}: {dotted(path)}".removesuffix(": ")
        lines.setdefault(path, f"{where}: {_explain(mistake, section, model)}")
    raise LightronError("\n".join(list(lines.values())[:10]))


def _section_in(annotation: Any) -> type[Options] | None:
    if isinstance(annotation, type) and issubclass(annotation, Options):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _follow(model: type[Options], location: KeyPath) -> tuple[KeyPath, type[Options]]:
    """The keys of `location` without pydantic's names for union members, and the last section."""
    for depth, key in enumerate(location):
        if isinstance(key, str):
            field = model.model_fields.get(key)
            inner = field and _section_in(field.annotation)
            if not inner:
                return location[: depth + 1], model
            model = inner
    return location, model


def _explain(mistake: Any, section: type[Options], root: type[Options]) -> str:
    kind, found = mistake["type"], mistake["input"]
    if kind == "extra_forbidden":
        key = mistake["loc"][-1]
        if ":" in str(key):
            return "unknown key. In YAML, a space must follow the colon."
        for name, field in root.model_fields.items():
            if (home := _section_in(field.annotation)) and key in home.model_fields:
                return f"unknown key here. Did you mean '{name}.{key}'?"
        return f"unknown key. {suggest(key, section.model_fields)}"
    if kind == "missing":
        return "this key is required."
    if kind == "value_error":
        return f"{str(mistake['ctx']['error']).rstrip('.')}."
    if kind == "model_type":
        return f"expected keys and values, found {found!r:.80}."
    message = f"found {found!r:.80}, but it {mistake['msg'].removeprefix('Input ')}."
    if kind == "literal_error":
        hint = suggest(found, mistake["ctx"]["expected"].split("'")[1::2])
        return f"{message} {hint}" if hint.endswith("?") else message
    return message


class PluginChoice(Options):
    """A component of any kind: a name alone, or `name: {options}`."""

    name: str
    options: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _from_yaml(cls, item: Any) -> Any:
        if isinstance(item, str):
            return {"name": item, "options": {}}
        if isinstance(item, dict) and len(item) == 1:
            [(name, options)] = item.items()
            if isinstance(options, dict | None):
                return {"name": name, "options": options or {}}
        raise ValueError(f"write one plugin an item, as `name` or `name: {{size: 2}}`, not {item}")

    @model_serializer
    def _to_yaml(self) -> Any:
        return {self.name: self.options} if self.options else self.name
