"""Looks at the start of a run's data, since a model's tower is built only if that needs it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from lightron_core.attachments import Attachment
from lightron_core.checkpoint.folder import checkpoint_in
from lightron_core.config import Config
from lightron_core.data.examples import Record
from lightron_core.data.inputs import Input, evaluation_inputs, training_inputs
from lightron_core.engine.stack import Stack
from lightron_core.errors import LightronError
from lightron_core.loading.source import ModelSource
from lightron_core.remote import as_path

_PARTS, _RECORDS, _CHARACTERS = 16, 10_000, 16 << 20  # of each source, and of each of those parts
_SAMPLES = 16


class Survey(NamedTuple):
    has_tower: bool
    cost_per_token: float = 1.0
    samples: tuple[Attachment, ...] = ()


def survey(config: Config, model: ModelSource, manifest: dict[str, Any]) -> Survey:
    """`manifest` is that of the run's newest checkpoint."""
    wanted, processor = config.model.tower, model.processor
    if wanted is False and manifest.get("has_tower"):
        raise LightronError(
            "model.tower: the run in output_dir has its tower, which would be lost."
        )
    if processor is None or wanted is False:
        return Survey(has_tower=False)
    earlier = checkpoint_in(as_path(config.model.name)) if config.model.name else None
    had_one = (manifest or (earlier.manifest if earlier else {})).get("has_tower", False)
    if not config.dataset.is_given:  # a program may pass anything
        is_safe = all(each.handles_shared_prompts for each in Stack(config.plugins).plugins)
        return Survey(
            wanted is True or had_one or (not manifest and processor.is_ready and is_safe)
        )
    for data in _inputs(config, model):
        if found := _sample(data):
            return found
    return Survey(wanted is True or had_one)


def settle_tower(config: Config, model: ModelSource, manifest: dict[str, Any]) -> None:
    if model.has_tower is None:
        model.use_tower(*survey(config, model, manifest))


def _inputs(config: Config, model: ModelSource) -> Iterator[Input]:
    with suppress(LightronError):  # whoever reads the data says what is wrong with it
        for number, phase in enumerate(config.by_phase().values()):
            yield from training_inputs(phase, model, number)
        yield from evaluation_inputs(config, model)


def _sample(data: Input) -> Survey | None:
    """None if its first records have no attachment."""
    for records in _first_records(data):
        attached: list[Record] = []
        with suppress(LightronError):
            attached += filter(data.form.has_attachments, records)
        if attached:
            try:
                examples = [tokens for _, tokens in data.encode(attached[:_SAMPLES])]
            except LightronError:
                examples = []
            samples = tuple(each for tokens in examples for each in tokens.attachments.values())
            cost = sum(each.cost for each in samples) * len(attached) / len(records)
            return Survey(True, cost / max(1, sum(len(each.ids) for each in examples)), samples)
    return None


def _first_records(data: Input) -> Iterator[list[Record]]:
    with suppress(LightronError, OSError):
        for part in [] if data.records.holds_ids else data.records.parts()[:_PARTS]:
            records = chain.from_iterable(map(part.read, range(part.shards)))
            first, size = [], 0
            with suppress(LightronError):
                for record in islice(records, min(_RECORDS, data.options.max_samples or _RECORDS)):
                    first.append(record)
                    if (size := size + record.size) > _CHARACTERS:
                        break
            yield first
