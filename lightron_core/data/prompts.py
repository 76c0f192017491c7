"""Prompts: examples that end before an answer, and keep the other columns of their records."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from lightron_core.attachments import Attached, attached_to
from lightron_core.batches import NO_TARGET, Row
from lightron_core.config.schema import Config
from lightron_core.data.examples import RECORD, Record, unpacked, with_lists
from lightron_core.data.form import FormSetting, form_for
from lightron_core.errors import LightronError, error_at
from lightron_core.loading.settings import position_limit
from lightron_core.loading.source import ModelSource
from lightron_core.loading.tokenizer import Tokenizer
from lightron_core.model.objective import Objective, make_objective
from lightron_core.textfile import read_json

PROMPTS = "prompts"
"""The name of their form."""


class Prompt(NamedTuple):
    place: str
    ids: list[int]
    values: dict[str, Any]
    """`prompt`, as text, messages or ids, and its record's other columns."""
    attachments: Attached = {}  # noqa: RUF012


def _asking_for_prompts() -> Objective:
    objective = Objective("sampling", "rollouts", None)
    objective.example_form = PROMPTS
    return objective


def objective_of_data(config: Config) -> Objective:
    """What says which form the config's data has."""
    return make_objective(config.objective) if config.rollouts is None else _asking_for_prompts()


def prompt_in(row: Row) -> Prompt:
    """A prompt's one target stands for the answer."""
    length = int((row["targets"] != NO_TARGET).argmax()) + 1
    record = unpacked(row[RECORD].tobytes())
    return Prompt(record.place, row["input_ids"][:length].tolist(), record.values, attached_to(row))


class PromptReader:
    """From records to prompts, and from an answer's ids to its text."""

    def __init__(self, setting: FormSetting, model: ModelSource) -> None:
        self._model, self._told = model, set[str]()
        self.position_limit = position_limit(model.config)
        """For a model that cannot read more tokens at once."""
        self.form = form_for(
            replace(
                setting,
                source=setting.source.for_given_records(),
                seq_length=1 << 31,
                objective=_asking_for_prompts(),
            )
        )

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None if the model has none, or too few tokens for the one that it got by default."""
        tokenizer = self._model.tokenizer
        fits = tokenizer and (tokenizer.folder or tokenizer.size <= self._model.vocab_size)
        return tokenizer if fits else None

    def read(self, given: Sequence[Mapping[str, Any] | Record]) -> list[Prompt]:
        records = [
            each if isinstance(each, Record) else Record(f"prompts[{n}]", with_lists(each))
            for n, each in enumerate(given)
        ]
        prompts, vocab = [], self._model.vocab_size
        for record, tokens in zip(records, self.form.encode(records), strict=True):
            if not tokens or not tokens.record:
                raise error_at(record.place, "this prompt is empty")
            if (highest := tokens.ids.max()) >= vocab:
                cause = f"token id {highest} is outside the model's {vocab} tokens"
                raise error_at(record.place, cause)
            ids = tokens.ids[:-1].tolist()
            prompts.append(Prompt(record.place, ids, tokens.record.values, tokens.attachments))
        return prompts

    def new_warnings(self) -> list[str]:
        return self.form.findings.warnings_beyond(self._told)

    def text(self, ids: list[int]) -> str | None:
        tokenizer = self.tokenizer
        return tokenizer.full.decode(ids, skip_special_tokens=True) if tokenizer else None

    def stop_ids(self, more: Iterable[int | str] = ()) -> frozenset[int]:
        """Those of the model, its tokenizer and its chat template, and `more`."""
        return frozenset([*self._usual_stop_ids, *map(self._id_of, more)])

    @cached_property
    def _usual_stop_ids(self) -> Collection[int]:
        model, tokenizer = self._model, self.tokenizer
        found: list[Any] = []
        if tokenizer:
            turn_ends = map(self._id_of, self.form.stop_tokens())
            found += [tokenizer.end_ids, tokenizer.stop_ids, *turn_ends]
        is_own = not tokenizer or (tokenizer.folder and tokenizer.folder == model.folder)
        if is_own or "eos_token_id" in model.options.config:  # or they are another tokenizer's
            configs = model.config, model.config.get_text_config()
            found += [getattr(each, "eos_token_id", None) for each in configs]
        if is_own and model.folder and (path := model.folder / "generation_config.json").exists():
            found.append(read_json(path).get("eos_token_id"))
        return {n for each in found for n in ([each] if isinstance(each, int) else each or ())}

    def _id_of(self, token: int | str) -> int:
        if isinstance(token, int):
            ids = [token]
        elif self.tokenizer:
            [ids] = self.tokenizer.encode([token])
        else:
            raise LightronError(f"stop: the model has no tokenizer to read {token!r}. Give an id.")
        if len(ids) != 1 or not 0 <= ids[0] < self._model.vocab_size:
            raise LightronError(f"stop: {token!r} is not one token of this model.")
        return int(ids[0])
