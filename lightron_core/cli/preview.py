"""`lightron prepare`: the counts, and a few rows as the model will see them."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from lightron_core.batches import NO_TARGET, SIDE, Row
from lightron_core.config import Config
from lightron_core.config.phases import PhaseSchedule, in_steps
from lightron_core.data.corpus import Corpus
from lightron_core.errors import counted
from lightron_core.model.objective import make_objective
from lightron_core.report.console import Console
from lightron_core.run.resuming import hub_of_run, resolve_run_model

_TOKENS_SHOWN = 300


def prepare_and_show(config: Config, rows: int) -> None:
    console = Console()
    source = resolve_run_model(config, hub_of_run(config))
    with console.tokenising() as progress:
        corpus = Corpus(config, source, progress)
    config = in_steps(config, corpus.facts.epoch_rows)
    console.facts([*(("data", line) for line in corpus.facts.summary), *_amounts(config, corpus)])
    for warning in corpus.facts.warnings:
        console.warn(warning)
    tokenizer = source.tokenizer.full if source.tokenizer and corpus.facts.is_text else None
    for place in range(min(rows, corpus.facts.epoch_rows or rows)):
        marks = "green" if console.is_live else "within «»"
        console.say((f"\nRow {place + 1}, with its targets {marks}:", "bold"))
        row = corpus.training_row(place)
        for label, part in _parts(row):
            console.say((label, "bold"), *_marked(part, tokenizer, console.is_live))
        for name in make_objective(config).fields:
            given = row[name][(row["targets"] != NO_TARGET) & ~np.isnan(row[name])]
            values = [f"{value:g}" for value, _ in groupby(given)] or ["not given"]
            console.say((f"{name}: ", "bold"), " ".join(values[:_TOKENS_SHOWN]))


def _amounts(config: Config, corpus: Corpus) -> Iterator[tuple[str, str]]:
    training = config.training
    if packed := [each.facts for each in corpus.training]:
        targets, tokens = (sum(facts[key] for facts in packed) for key in ("targets", "tokens"))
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
        ("rejected: " if row[SIDE][a] else "chosen: ", {k: v[a:b] for k, v in row.items()})
        for a, b in pairwise(borders)
    ]


def _marked(row: Row, tokenizer: Any, in_colour: bool) -> list[tuple[str, str]]:
    ids = row["input_ids"].tolist()
    learned = [False, *(row["targets"] != NO_TARGET).tolist()]
    parts = []
    for is_target, pairs in groupby(
        zip(ids[:_TOKENS_SHOWN], learned, strict=False), lambda p: p[1]
    ):
        tokens = [token for token, _ in pairs]
        text = tokenizer.decode(tokens) if tokenizer else f" {' '.join(map(str, tokens))} "
        parts.append(
            (f"«{text}»" if is_target and not in_colour else text, "green" if is_target else "dim")
        )
    if len(ids) > _TOKENS_SHOWN:
        parts.append((f" ... and {len(ids) - _TOKENS_SHOWN} more tokens", "italic"))
    return parts
