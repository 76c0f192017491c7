"""Rows from records that a program passes, one example a row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightron_core.attachments import cut_before, with_attachments
from lightron_core.batches import NO_TARGET, SIDE, Row
from lightron_core.data.examples import Record, Tokens, with_lists
from lightron_core.data.form import Findings, Form, FormSetting, form_for
from lightron_core.data.packing import with_positions_by_side
from lightron_core.errors import error_at
from lightron_core.model.objective import Objective

_OF_SINGLE_EXAMPLES = {"input_ids", "text", "completion"}


class RowMaker:
    """Nothing is cut or dropped, so each record has its row."""

    def __init__(self, setting: FormSetting, vocab_size: int) -> None:
        self._setting, self._vocab = replace(setting, overlong="error"), vocab_size
        self._length = setting.seq_length
        self._forms: dict[str, Form] = {}
        self._told: set[str] = set()

    @property
    def findings(self) -> list[Findings]:
        return [form.findings for form in self._forms.values()]

    def new_warnings(self) -> list[str]:
        return [new for each in self.findings for new in each.warnings_beyond(self._told)]

    def for_training(self, records: Sequence[Mapping[str, Any]]) -> list[Row]:
        return self._rows(records, self._form("training", self._setting.objective))

    def for_scoring(self, records: Sequence[Mapping[str, Any]]) -> list[Row]:
        """They need none of the objective's fields, and may be single examples under any."""
        trained = self._setting.objective
        plain = Objective(trained.name, trained.place, None)
        if trained.documents_per_example == 1 or not any(
            _OF_SINGLE_EXAMPLES & set(each) for each in records
        ):
            plain.example_form = trained.example_form
            plain.documents_per_example = trained.documents_per_example
        return self._rows(records, self._form(f"scoring {plain.example_form}", plain))

    def _form(self, purpose: str, objective: Objective) -> Form:
        if purpose not in self._forms:
            self._forms[purpose] = form_for(replace(self._setting, objective=objective))
        return self._forms[purpose]

    def _rows(self, given: Sequence[Mapping[str, Any]], form: Form) -> list[Row]:
        records = [Record(f"examples[{n}]", with_lists(values)) for n, values in enumerate(given)]
        encoded = zip(records, form.encode(records), strict=True)
        return [self._row(record.place, tokens) for record, tokens in encoded]

    def _row(self, place: str, tokens: Tokens | None) -> Row:
        if not tokens or not len(ids := tokens.ids):
            raise error_at(place, "an answer in it is empty" if tokens else "this example is empty")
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
        row = with_attachments(row, tokens.attachments, np.arange(len(ids)))
        # The last token is only a target.
        kept = None if SIDE in row else cut_before(tokens.attachments, self._length, self._length)
        return with_positions_by_side({name: values[:kept] for name, values in row.items()})
