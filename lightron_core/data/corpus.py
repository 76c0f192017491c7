"""A config's data, prepared: the rows for training and for evaluation."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightron_core.batches import Row
from lightron_core.cache import DamagedCache
from lightron_core.config import Config
from lightron_core.config.data import SourceOptions
from lightron_core.data.order import Mixture, shuffled
from lightron_core.data.packing import PackedRows, Packing
from lightron_core.data.readers import FORMATS, PLAIN_TEXT, format_of
from lightron_core.data.tokens import Progress, TokenStore
from lightron_core.errors import LightronError, counted
from lightron_core.loading.source import ModelSource
from lightron_core.model.objective import make_objective

_CUT_PROMPTS = (
    "`dataset.packing: concat` cuts examples at the end of each row, and so parts some answers "
    "from their prompts. `whole` keeps them together"
)


@dataclass(frozen=True)
class CorpusFacts:
    """What ranks that read no data need to know of it."""

    identity: dict[str, Any]
    is_text: bool
    has_prompts: bool
    is_chat: bool
    revised: list[bool]
    """For each source: whether release 0.1 may have made other token ids of it."""
    row_length: float
    """The mean number of tokens in a row."""
    eval_rows: int
    summary: list[str]
    warnings: list[str]


def training_sources(config: Config) -> dict[str, SourceOptions]:
    """Each source by its place in the config."""
    if not config.dataset.mixture:
        return {"dataset.name": config.dataset.sources[0]}
    return {f"dataset.mixture[{n}]": source for n, source in enumerate(config.dataset.sources)}


def evaluation_sources(config: Config) -> list[SourceOptions]:
    """Those that are read for evaluation alone."""
    options, sources = config.eval, config.dataset.sources
    if not options or options.holdout:
        return []
    changes = options.model_dump(include={"split", "max_samples"})
    if options.name:
        sources = sources[:1]
        if options.name != sources[0].name:
            changes |= {"name": options.name, "subset": None, "revision": None}
            if format_of(Path(str(options.name))) in set(FORMATS) - set(PLAIN_TEXT):
                changes["text_unit"] = "auto"
    return [source.model_copy(update=changes) for source in sources]


class Corpus:
    training: list[PackedRows]
    evaluation: list[PackedRows]

    def __init__(
        self, config: Config, model: ModelSource, progress: Progress = lambda *_: None
    ) -> None:
        if not config.dataset.is_given:
            raise LightronError(
                "dataset: `name` is required: a file, a hub data set or builtin:python."
            )
        self._config, self._model, self._progress = config, model, progress
        self._objective = make_objective(config)
        weights = [source.weight for source in config.dataset.sources]
        self._mixture = Mixture(weights)
        self._rebuilding = threading.Lock()
        # Each attempt discards the damaged folder that stopped it.
        for attempts_left in reversed(range(3 * len(weights) + 1)):
            try:
                self._open()
                break
            except DamagedCache:
                if not attempts_left:
                    raise
        self._progress = lambda *_: None

        dataset, stores = config.dataset, [rows.store for rows in self.training]
        identity = dataset.model_dump(include={"packing", "shuffle", "overlong", "cross_document"})
        identity["tokens"] = [store.facts["content"] for store in stores]
        identity["weights"] = [weight / sum(weights) for weight in weights]
        identity["holdout"] = (config.eval and config.eval.holdout) or 0.0
        texts = [store for store in stores if store.facts["is_text"]]
        has_prompts = any(store.has_labels for store in texts)
        warnings = [
            w for rows in self.training + self.evaluation for w in rows.store.facts["warnings"]
        ]
        if has_prompts and dataset.packing == "concat" and not self._objective.pairs:
            warnings.append(_CUT_PROMPTS)
        is_chat = any(store.facts["is_chat"] for store in stores)
        if dataset.chat_template_kwargs and not is_chat:
            warnings.append("dataset.chat_template_kwargs has no effect: no chat template is used")
        self.facts = CorpusFacts(
            identity=identity,
            is_text=bool(texts),
            has_prompts=has_prompts,
            is_chat=is_chat,
            revised=[store.facts["revised"] for store in stores],
            row_length=min(rows.facts["tokens"] / len(rows) for rows in self.training),
            eval_rows=sum(map(len, self.evaluation)),
            summary=self._summary,
            warnings=list(dict.fromkeys(warnings)),
        )

    def training_row(self, place: int) -> Row:
        source, turn = self._mixture.source_of(place)
        count = len(self.training[source])
        epoch, index = divmod(turn, count)
        if self._config.dataset.shuffle:
            index = shuffled(index, count, self._config.training.seed, source, epoch)
        return self._sound(lambda: self.training[source][index])

    def evaluation_row(self, index: int) -> Row:
        source = 0
        while index >= len(self.evaluation[source]):
            source, index = source + 1, index - len(self.evaluation[source])
        return self._sound(lambda: self.evaluation[source][index])

    def _sound(self, read: Callable[[], Row]) -> Row:
        """A row, for which the cache is built again if it turns out to be damaged."""
        try:
            return read()
        except DamagedCache as damage:
            with self._rebuilding:
                before = [rows.store.key for rows in self.training + self.evaluation]
                fresh = Corpus(self._config, self._model)
                if [rows.store.key for rows in fresh.training + fresh.evaluation] != before:
                    raise LightronError(f"{damage} The data has changed, too.") from None
                self.training, self.evaluation = fresh.training, fresh.evaluation
            return read()

    def _open(self) -> None:
        self._summary: list[str] = []
        dataset, evaluation = self._config.dataset, self._config.eval
        length, holdout = self._config.training.seq_length, evaluation and evaluation.holdout
        method = dataset.packing
        if self._objective.pairs:  # never cut, and with room for both answers
            method, length = "none" if method == "none" else "whole", 2 * length
        if dataset.cross_document and (self._objective.pairs or self._objective.fields):
            raise LightronError("dataset.cross_document: this objective needs its examples apart.")
        reorders = dataset.shuffle and method == "whole"
        packing = Packing(method, length, dataset.overlong, reorders, holdout or 0.0)
        self.training = [
            self._pack(self._tokenise(source, place), packing, source, place)
            for place, source in training_sources(self._config).items()
        ]
        packing = replace(packing, max_samples=evaluation.max_samples if evaluation else None)
        self.evaluation = [
            self._pack(self._tokenise(source, "eval"), packing, source, "eval")
            for source in evaluation_sources(self._config)
        ]
        if holdout:
            self.evaluation = [
                self._pack(
                    rows.store, replace(packing, takes_held_out=True), source, "eval.holdout"
                )
                for rows, source in zip(self.training, dataset.sources, strict=True)
            ]

    def _tokenise(self, source: SourceOptions, place: str) -> TokenStore:
        store = TokenStore(
            source, self._config, self._model, self._objective, place, self._progress
        )
        (highest, where), vocab = store.facts["highest_id"], self._model.vocab_size
        if highest >= vocab:
            raise LightronError(
                f"{where}: token id {highest} is outside the model's vocabulary, which ends at "
                f"{vocab - 1}. Use the model's own tokenizer, or let the embedding grow with "
                f"`model.config: {{vocab_size: {highest + 1}}}`."
            )
        return store

    def _pack(
        self, store: TokenStore, packing: Packing, source: SourceOptions, place: str
    ) -> PackedRows:
        rows = PackedRows(store, packing, self._config.dataset.cross_document)
        facts, name = rows.facts, source.name
        if facts["overlong"] and packing.overlong == "error":
            length, where = store.facts["longest"]
            raise LightronError(
                f"{where}: this example has {length} tokens, and {facts['overlong']} in all "
                f"are too long for a row of {packing.seq_length}. Raise training.seq_length, "
                "or set dataset.overlong to truncate, split or drop."
            )
        if not facts["targets"]:
            causes = [f"{warning[0].upper()}{warning[1:]}." for warning in store.facts["warnings"]]
            raise LightronError(
                " ".join([f"{place}: {name}", _why_no_target(rows, packing), *causes])
            )
        filled = facts["tokens"] / (len(rows) * packing.seq_length)
        counts = [
            counted(facts["examples"], "example"),
            f"{facts['tokens']:,} tokens",
            f"{counted(len(rows), 'row')} {filled:.1%} full",
        ]
        if facts["overlong"]:
            counts.append(f"{facts['overlong']:,} too long ({packing.overlong})")
        if facts["idle"]:
            counts.append(f"{facts['idle']:,} without a target")
        if store.facts["empty"] and not packing.takes_held_out:
            counts.append(f"{store.facts['empty']:,} empty skipped")
        if store.left_out and not place.startswith("eval"):
            counts.append(f"{counted(store.left_out, 'file')} left out as not of this split")
        purpose = "evaluation on " if place.startswith("eval") else ""
        self._summary.append(f"{purpose}{name}: {', '.join(counts)}")
        return rows


def _why_no_target(rows: PackedRows, packing: Packing) -> str:
    examples = rows.store.facts["examples"]
    if not examples:
        return "has no example that is not empty."
    if not rows.facts["examples"]:
        side = "evaluation" if packing.takes_held_out else "training"
        return (
            f"has {examples} example(s), of which a holdout of {packing.holdout} leaves none for "
            f"{side}."
        )
    if rows.store.facts["targets"] and rows.facts["overlong"]:
        return f"has no target within {packing.seq_length} tokens. Raise training.seq_length."
    return "has no target to learn: no assistant turn, no label but -100, or only single tokens."
