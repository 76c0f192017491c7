"""The counts of the data, and a few rows as the model will see them."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lightron_core import Config
from lightron_core.api import Console, counted
from lightron_core.api.data import Attached, Attachment, attached_to
from lightron_core.api.family import NO_TARGET
from lightron_core.api.learning import SIDE, make_objective
from lightron_core.api.sampling import Prompt, prompt_in
from lightron_core.api.tools import Corpus, PhaseSchedule, in_steps, resolve_run_model

Row = dict[str, np.ndarray]
_TOKENS_SHOWN = 300
_LABELS = {0: "chosen: ", 1: "rejected: "}


def prepare_and_show(config: Config, rows: int) -> None:
    console = Console()
    source = resolve_run_model(config)
    with console.tokenising() as progress:
        corpus = Corpus(config, source, progress)
    config = in_steps(config, corpus.facts.epoch_rows)
    console.facts([*(("data", line) for line in corpus.facts.summary), *_amounts(config, corpus)])
    for warning in corpus.facts.warnings:
        console.warn(warning)
    tokenizer = source.tokenizer.full if source.tokenizer and corpus.facts.is_text else None
    for number in range(min(rows, corpus.facts.epoch_rows or rows)):
        if config.rollouts is not None:
            _show_prompt(prompt_in(corpus.training_row(number)), tokenizer, console)
            continue
        marks = "green" if console.is_live else "within «»"
        console.say((f"\nRow {number + 1}, with its targets {marks}:", "bold"))
        row = corpus.training_row(number)
        for label, part in _parts(row):
            console.say((label, "bold"), *_marked(part, tokenizer, console.is_live))
        for name in make_objective(config.objective).fields:
            given = row[name][(row["targets"] != NO_TARGET) & ~np.isnan(row[name])]
            values = [f"{value:g}" for value, _ in groupby(given)] or ["not given"]
            console.say((f"{name}: ", "bold"), " ".join(values[:_TOKENS_SHOWN]))


def _show_prompt(prompt: Prompt, tokenizer: Any, console: Console) -> None:
    console.say((f"\nThe prompt at {prompt.place}, of {len(prompt.ids):,} tokens:", "bold"))
    items = _with_pictures(prompt.ids, prompt.attachments)[-_TOKENS_SHOWN:]
    text = _as_text([each for _, each in items], tokenizer)
    console.say(text if tokenizer else text.strip())
    columns = ", ".join(name for name in prompt.values if name != "prompt")
    console.say(("columns for rewards: ", "bold"), columns or "none")


def _amounts(config: Config, corpus: Corpus) -> Iterator[tuple[str, str]]:
    training = config.training
    if packed := [each.facts for each in corpus.training]:
        targets, tokens = (sum(facts[key] for facts in packed) for key in ("targets", "tokens"))
        if config.rollouts is None:
            yield "targets", f"{targets / tokens:.1%} of the tokens"
        yield "epoch", f"{corpus.facts.epoch_rows / training.global_batch_size:,.1f} steps"
    yield "run", f"{counted(training.total_steps, 'step')}, which read"
    for name, rows, epochs in corpus.reading(PhaseSchedule(config).rows(training.total_steps).stop):
        share = "" if epochs is None else f", {epochs:,.2f} epochs"
        yield "", f"{name}: {counted(rows, 'row')}{share}"


def _parts(row: Row) -> list[tuple[str, Row]]:
    """The whole row or, of pairs, each side with its label."""
    if SIDE not in row:
        return [("", row)]
    borders = [*np.flatnonzero(row["positions"] == 0), len(row[SIDE])]
    return [
        (_LABELS.get(row[SIDE][a], "further: "), {k: v[a:b] for k, v in row.items()})
        for a, b in pairwise(borders)
    ]


def _marked(row: Row, tokenizer: Any, in_colour: bool) -> list[tuple[str, str]]:
    learned = [False, *(row["targets"] != NO_TARGET).tolist()]
    items = _with_pictures(row["input_ids"].tolist(), attached_to(row))
    parts = []
    for is_target, run in groupby(items[:_TOKENS_SHOWN], lambda item: learned[item[0]]):
        text = _as_text([each for _, each in run], tokenizer)
        parts.append(
            (f"«{text}»" if is_target and not in_colour else text, "green" if is_target else "dim")
        )
    if items[_TOKENS_SHOWN:]:
        more = len(row["input_ids"]) - items[_TOKENS_SHOWN][0]
        parts.append((f" ... and {more} more tokens", "italic"))
    return parts


def _with_pictures(ids: list[int], attached: Attached) -> list[tuple[int, int | Attachment]]:
    """Each token with its index, and each picture in the place of all its own."""
    items: list[tuple[int, int | Attachment]] = list(enumerate(ids))
    for start, picture in sorted(attached.items(), reverse=True):
        items[start : start + picture.length] = [(start, picture)]
    return items


def _as_text(items: list[Any], tokenizer: Any) -> str:
    texts: list[str] = []
    for is_picture, run in groupby(items, lambda each: isinstance(each, Attachment)):
        alike = list(run)
        if is_picture:
            texts += map(_described, alike)
        else:
            texts.append(tokenizer.decode(alike) if tokenizer else f" {' '.join(map(str, alike))} ")
    return "".join(texts)


def _described(picture: Attachment) -> str:
    name = Path(picture.file).name if picture.file else "a picture"
    size = " by ".join(map(str, picture.details.get("size", ())))
    return f"[{name}, {size}, {counted(picture.length, 'token')}]"
