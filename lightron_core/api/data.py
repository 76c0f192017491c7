"""For the author of a source or a form. docs/components.md explains it."""

from lightron_core.config.data import SourceOptions
from lightron_core.data.examples import MAX_RECORD, TOO_LONG, Cell, Record, Tokens
from lightron_core.data.form import (
    FORMS,
    ColumnUse,
    Findings,
    Form,
    FormSetting,
    Rewriter,
    form_for,
)
from lightron_core.data.source import IdFile, Part, Reading, Records, Source
from lightron_core.data.tokens import check_highest_id
from lightron_core.errors import ReadError
from lightron_core.loading.hub import is_hub_name
from lightron_core.loading.tokenizer import Tokenizer
from lightron_core.remote import retried

__all__ = [
    "FORMS",
    "MAX_RECORD",
    "TOO_LONG",
    "Cell",
    "ColumnUse",
    "Findings",
    "Form",
    "FormSetting",
    "IdFile",
    "Part",
    "ReadError",
    "Reading",
    "Record",
    "Records",
    "Rewriter",
    "Source",
    "SourceOptions",
    "Tokenizer",
    "Tokens",
    "check_highest_id",
    "form_for",
    "is_hub_name",
    "retried",
]
