"""A streamed source. Its turns go round its lanes."""

import math
from bisect import bisect_right
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from lightron_core.batches import Row
from lightron_core.cache import digest
from lightron_core.config import Config
from lightron_core.config.data import SourceOptions
from lightron_core.data.examples import Tokens
from lightron_core.data.packing import Packing
from lightron_core.data.prepared import refuse_columns
from lightron_core.data.records import Columns, Record
from lightron_core.data.sources import find_sources, reading_of
from lightron_core.data.stream.lane import Cursor, Lane
from lightron_core.data.stream.shards import Shards
from lightron_core.data.tokens import check_highest_id, encode_records, make_encoder
from lightron_core.engine.mesh import stable_seed
from lightron_core.errors import LightronError, counted
from lightron_core.loading.source import ModelSource
from lightron_core.model.objective import Objective

_BYTES_A_LANE = 8 << 20  # at least. A small source has one lane, and so exact epochs
_SAMPLE_RECORDS, _SAMPLE_SHARDS = 32, 64


class StreamedSource:
    def __init__(
        self,
        options: SourceOptions,
        config: Config,
        model: ModelSource,
        objective: Objective,
        place: str,
    ) -> None:
        dataset = config.dataset
        found = find_sources(options, place, model.hub)
        if found[0].kind == "token files":
            refuse_columns(objective, place)
        self._name = f"{place}: {options.name}"
        self._vocab = model.vocab_size
        self._columns = Columns(options.columns, objective)
        self._encoder = make_encoder(config, model)
        reading = reading_of(options, self._columns, dataset.packing)
        self._shards = shards = Shards(found, options, reading, model.vocab_size)
        most = min(dataset.lanes, len(shards), shards.size // _BYTES_A_LANE)
        self.lanes = max(1, most) if dataset.shuffle else 1
        self.facts = self._sample()
        self.key = self.facts["content"] = digest(
            [shards.key, self.facts["content"], self.lanes, dataset.shuffle]
        )
        self._seed = stable_seed(config.training.seed, self.key) if dataset.shuffle else None
        self._packings: list[tuple[int, Packing, bool]] = []
        self._saved: dict[int, Cursor] = {}
        self._open: dict[int, Lane] = {}

    def describe(self) -> str:
        return (
            f"streamed from {counted(len(self._shards), 'shard')} in {counted(self.lanes, 'lane')}"
        )

    def use(self, turn: int, packing: Packing, cross_document: bool) -> None:
        self._packings.append((turn, packing, cross_document))

    def row(self, turn: int) -> Row:
        """It is quick for a lane's next turn. Those between are read and dropped."""
        rows, number = divmod(turn, self.lanes)
        lane = self._open.pop(number, None)  # one that fails half way is not used again
        if lane is None or lane.rows > rows:
            saved = self._saved.get(number, Cursor())
            share = range(number, len(self._shards), self.lanes)
            cursor = saved if saved.rows <= rows else Cursor()
            lane = Lane(self._name, self._shards, self._encode, share, self._seed, cursor)
        while lane.rows <= rows:
            index = bisect_right(
                self._packings, lane.rows * self.lanes + number, key=lambda p: p[0]
            )
            row = lane.next_row(*self._packings[index - 1][1:])
        self._open[number], self._saved[number] = lane, lane.cursor
        return row

    def cursors(self) -> dict[int, Cursor]:
        return dict(self._saved)

    def restore(self, cursors: dict[int, Cursor]) -> None:
        self._saved = dict(cursors)
        self._open = {}

    def _encode(self, records: list[Record]) -> list[tuple[str, Tokens]]:
        examples = encode_records(records, self._columns, self._encoder)
        for place, tokens in examples:
            highest = max(each.max() for each in (tokens.ids, tokens.labels) if each is not None)
            check_highest_id(int(highest), place, self._vocab)
        return examples

    def _sample(self) -> dict[str, Any]:
        """What the first records say of the source."""
        for number in range(min(len(self._shards), _SAMPLE_SHARDS)):
            if found := self._encode(list(islice(self._shards.read(number), _SAMPLE_RECORDS))):
                examples = [tokens for _, tokens in found]
                return {
                    "is_text": self._encoder.used_tokenizer,
                    "is_chat": self._encoder.used_template,
                    "has_labels": any(tokens.labels is not None for tokens in examples),
                    "revised": False,
                    "document_length": _mean_length(examples),
                    "warnings": self._encoder.notices.warnings(),
                    "content": digest(
                        [np.asarray(each).tolist() for t in examples for each in (t.ids, t.labels)]
                    ),
                }
        raise LightronError(f"{self._name} has no example that is not empty at its start.")


def _mean_length(examples: list[Tokens]) -> float:
    """A document that comes in parts goes on past the sample, and may have any length."""
    if len(examples) == 1 or any(tokens.joins for tokens in examples):
        return math.inf
    return fmean(len(tokens.ids) for tokens in examples)
