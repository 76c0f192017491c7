"""`lightron prepare`: the counts, and a few rows as the model will see them."""

from itertools import groupby
from typing import Any

from lightron_core.checkpoint.resuming import hub_of_run, resolve_run_model
from lightron_core.config import Config
from lightron_core.data.corpus import Corpus
from lightron_core.engine.batch import NO_TARGET, Row
from lightron_core.report.console import Console

_TOKENS_SHOWN = 300


def prepare_and_show(config: Config, rows: int) -> None:
    console, source = Console(), resolve_run_model(config, hub_of_run(config))
    with console.tokenising() as progress:
        corpus = Corpus(config, source, progress)
    packed, count = [each.facts for each in corpus.training], sum(map(len, corpus.training))
    targets = sum(facts["targets"] for facts in packed) / sum(facts["tokens"] for facts in packed)
    steps = count / config.training.global_batch_size
    console.facts(
        [
            *(("data", line) for line in corpus.facts.summary),
            ("targets", f"{targets:.1%} of the tokens"),
            ("epoch", f"{steps:,.1f} steps"),
        ]
    )
    for warning in corpus.facts.warnings:
        console.warn(warning)
    tokenizer = source.tokenizer.full if source.tokenizer and corpus.facts.is_text else None
    for place in range(min(rows, count)):
        marks = "green" if console.is_live else "within «»"
        console.say((f"\nRow {place + 1}, with its targets {marks}:", "bold"))
        console.say(*_marked(corpus.training_row(place), tokenizer, console.is_live))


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
