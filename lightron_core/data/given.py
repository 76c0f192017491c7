"""Rows from records that a program passes, one example a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightron_core.batches import NO_TARGET, SIDE, Row
from lightron_core.config import Config
from lightron_core.config.phases import PhaseSchedule
from lightron_core.data.encoding import ChatSettings, Encoder
from lightron_core.data.examples import Tokens
from lightron_core.data.packing import with_positions_by_side
from lightron_core.data.records import Columns, Record
from lightron_core.data.values import error_at
from lightron_core.loading.source import ModelSource
from lightron_core.model.objective import Objective


class RowMaker:
    def __init__(self, config: Config, model: ModelSource) -> None:
        self._dataset, self._vocab = config.dataset, model.vocab_size
        self._told: list[str] = []
        self._length = PhaseSchedule(config).longest_row
        chat = ChatSettings.of(config.dataset)
        self.encoder = Encoder(model.tokenizer, chat, self._length, overlong="error")

    def rows(self, records: Sequence[Mapping[str, Any]], objective: Objective) -> list[Row]:
        """Nothing is cut or dropped, so each record has its row."""
        columns = Columns(self._dataset.columns, objective, self._dataset.ignored_columns)
        examples = []
        for number, values in enumerate(records):
            place = f"examples[{number}]"
            if isinstance(values, Mapping):  # tensors and arrays stand for lists
                values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items()}
            if not (example := columns.example(Record(place, values), self.encoder.notices.add)):
                raise error_at(place, "this example is empty")
            examples.append((place, *example))
        encoded = self.encoder.encode(examples)
        return [self._row(each[0], tokens) for each, tokens in zip(examples, encoded, strict=True)]

    def new_warnings(self) -> list[str]:
        """Each kind is given once."""
        warnings = self.encoder.notices.warnings(but=self._told)
        self._told = self.encoder.notices.kinds
        return warnings

    def _row(self, place: str, tokens: Tokens) -> Row:
        if not len(ids := tokens.ids):
            raise error_at(place, "an answer of this pair is empty")
        labels = tokens.ids if tokens.labels is None else tokens.labels
        if SIDE not in tokens.fields and len(ids) > self._length + 1:
            raise error_at(
                place, f"it has {len(ids)} tokens, and training.seq_length is {self._length}"
            )
        if (highest := max(ids.max(), labels.max())) >= self._vocab:
            raise error_at(place, f"token id {highest} is outside the model's {self._vocab} tokens")
        row = {
            "input_ids": ids,
            "targets": np.append(labels[1:], NO_TARGET),
            "positions": np.arange(len(ids)),
        }
        for name, values in tokens.fields.items():
            row[name] = values if name == SIDE else np.append(values[1:], 0)
        kept = None if SIDE in row else self._length  # the last token is only a target
        return with_positions_by_side({name: values[:kept] for name, values in row.items()})
