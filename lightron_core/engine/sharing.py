"""Finds the prompts that a step's documents share, so that each is computed once.

A document borrows its beginning from an earlier one, if those tokens are the same and none of them
has a target. The rows of a micro-batch then become one row, without what is borrowed:

    rows     P P P a a | P P P b b | Q Q c c
    one row  P P P a a b b Q Q c c              the b's attend to the P's, and to each other

A micro-batch takes as many rows as fit in the room that it had, so a step may need fewer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightron_core.attachments import ATTACHMENTS
from lightron_core.batches import BORROWED, COPIES, NO_TARGET, START, Row

_SHORTEST = 4  # tokens that are worth borrowing
_LEAST_SAVING = 1 / 16  # of a rank's tokens


@dataclass
class _Document:
    columns: slice
    ids: np.ndarray
    prompt: bytes
    """The tokens before its first target."""
    start: int = 0
    """In the one row."""
    lender: "_Document | None" = None
    borrowed: int = 0

    @property
    def own(self) -> int:
        return len(self.ids) - self.borrowed


def with_shared_prompts(
    micro_batches: Sequence[Sequence[Row]], seq_length: int
) -> Sequence[Sequence[Row]]:
    """As many micro-batches, of which the last may now be empty. Unchanged if little is shared."""
    rows = [row for each in micro_batches for row in each]
    if any(ATTACHMENTS in row for row in rows):  # equal ids would not mean equal prompts
        return micro_batches
    found = [(row, _documents(row)) for row in rows]
    documents = [document for _, own in found for document in own]
    if sum(bool(document.prompt) for document in documents) < 2:
        return micro_batches
    longest = max(seq_length, *(len(row["input_ids"]) for row in rows))
    room = max(map(len, micro_batches)) * longest
    left = Counter(document.prompt for document in documents)
    merged = [_OneRow(left)]
    for row, own in sorted(found, key=lambda pair: pair[1][0].prompt if pair[1] else b""):
        if not merged[-1].add(row, own, room):
            merged.append(_OneRow(left))
            merged[-1].add(row, own, room)
        left.subtract(document.prompt for document in own)
    saved = sum(document.borrowed for document in documents)
    if saved < _LEAST_SAVING * sum(len(document.ids) for document in documents):
        return micro_batches
    return [[each.row()] for each in merged] + [[]] * (len(micro_batches) - len(merged))


def _documents(row: Row) -> list[_Document]:
    ids, has_target = (
        np.asarray(row["input_ids"], np.int64),
        np.not_equal(row["targets"], NO_TARGET),
    )
    starts = np.flatnonzero(np.equal(row["positions"], 0)).tolist()
    documents = []
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=False):
        length = int(has_target[start:stop].argmax())
        prompt = ids[start : start + length].tobytes() if length >= _SHORTEST else b""
        documents.append(_Document(slice(start, stop), ids[start:stop], prompt))
    return documents


class _OneRow:
    def __init__(self, left: Counter[bytes]) -> None:
        """`left` counts the prompts of the rows that no micro-batch has yet."""
        self._left = left
        self._rows: list[tuple[Row, list[_Document]]] = []
        self._length = 0
        self._lenders: dict[bytes, _Document] = {}  # by their prompts, and by their first tokens

    def add(self, row: Row, documents: list[_Document], room: int) -> bool:
        """False if it does not fit, after which no row may be added."""
        length = self._length
        for document in documents:
            document.lender, document.borrowed = self._loan_for(document)
            document.start = length
            length += document.own
            if document.prompt and not document.lender:
                self._lenders |= dict.fromkeys([document.prompt, _opening(document)], document)
        if fits := length <= room:
            self._rows.append((row, documents))
            self._length = length
        return fits

    def _loan_for(self, document: _Document) -> tuple[_Document | None, int]:
        prompt = np.frombuffer(document.prompt, np.int64)
        lender = self._lenders.get(document.prompt) or self._lenders.get(_opening(document))
        if not document.prompt or lender is None:
            return None, 0
        theirs = lender.ids[: len(prompt)]
        common = int(np.append(theirs != prompt[: len(theirs)], True).argmax())
        # A borrower cannot lend. If its whole prompt will come again, lending may save more.
        alike = self._left[document.prompt]
        return (lender, common) if alike * common >= (alike - 1) * len(prompt) else (None, 0)

    def row(self) -> Row:
        kept: list[Row] = []
        copies = np.zeros((self._length, len(self._rows)), np.float32)
        for number, (row, documents) in enumerate(self._rows):
            for document in documents:
                columns = slice(document.columns.start + document.borrowed, document.columns.stop)
                first = document.lender.start if document.lender else 0
                loan = first, first + document.borrowed
                kept.append(
                    {name: np.asarray(values)[columns] for name, values in row.items()}
                    | {START: np.full(document.own, document.start)}
                    | {BORROWED: np.tile(loan, (document.own, 1))}
                )
                copies[slice(*loan), number] += 1
                copies[document.start : document.start + document.own, number] += 1
        joined = {name: np.concatenate([each[name] for each in kept]) for name in kept[0]}
        return joined | {COPIES: copies}


def _opening(document: _Document) -> bytes:
    return document.ids[:_SHORTEST].tobytes()
