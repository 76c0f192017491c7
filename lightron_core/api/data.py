"""For the author of a source or a form. docs/components.md explains it."""

from lightron_core.attachments import (
    ATTACHMENTS,
    Attached,
    Attachment,
    attached_to,
    cut_before,
    shifted,
    with_attachments,
)
from lightron_core.config.data import SourceOptions
from lightron_core.data.examples import MAX_RECORD, TOO_LONG, Cell, Record, Tokens, part_of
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
from lightron_core.model.tower import Processor
from lightron_core.remote import retried

__all__ = [
    "ATTACHMENTS",
    "FORMS",
    "MAX_RECORD",
    "TOO_LONG",
    "Attached",
    "Attachment",
    "Cell",
    "ColumnUse",
    "Findings",
    "Form",
    "FormSetting",
    "IdFile",
    "Part",
    "Processor",
    "ReadError",
    "Reading",
    "Record",
    "Records",
    "Rewriter",
    "Source",
    "SourceOptions",
    "Tokenizer",
    "Tokens",
    "attached_to",
    "check_highest_id",
    "cut_before",
    "form_for",
    "is_hub_name",
    "part_of",
    "retried",
    "shifted",
    "with_attachments",
]
