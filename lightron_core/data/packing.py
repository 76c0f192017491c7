"""Arranges a source's examples in rows.

pieces.bin lists stretches of the token store as (start, length, whether the example goes on), and
rows.bin the piece at which each row ends; both int64. So a row costs the same in any corpus.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from struct import pack
from typing import Any, NamedTuple

import numpy as np

from lightron_core.attachments import with_attachments
from lightron_core.batches import NO_TARGET, SIDE, Row
from lightron_core.cache import CachedArray, cached
from lightron_core.config import Config
from lightron_core.data.examples import RECORD, Tokens, end_to_end, packed
from lightron_core.data.tokens import Store
from lightron_core.model.objective import Objective

Piece = tuple[int, int, bool]
_Most = Callable[[int, int], int]
_WINDOW = 8192  # examples that `whole` fits together at a time


@dataclass(frozen=True)
class Packing:
    method: str
    seq_length: int
    overlong: str
    reorders: bool
    holdout: float = 0.0
    takes_held_out: bool = False
    max_samples: int | None = None

    @staticmethod
    def of(config: Config, objective: Objective, holdout: float = 0.0) -> "Packing":
        dataset, length = config.dataset, config.training.seq_length
        method = dataset.packing
        if objective.keeps_examples_whole:  # and each of an example's documents has room
            method = "none" if method == "none" else "whole"
            length = objective.documents_per_example * length
        reorders = dataset.shuffle and method == "whole"
        return Packing(method, length, dataset.overlong, reorders, holdout)


class AlreadyRead(NamedTuple):
    """Stretches of a store that rows must leave out."""

    key: Any
    find: Callable[[], np.ndarray]
    """Gives [stretches, (start, stop)]."""


class PackedRows:
    def __init__(
        self, store: Store, packing: Packing, cross_document: bool, taken: AlreadyRead | None = None
    ) -> None:
        self.store, self.packing, self.taken = store, packing, taken
        self.cross_document = cross_document
        key = [store.key, asdict(packing), *([taken.key] if taken else [])]
        folder, self.facts = cached("rows", key, lambda path: _write(path, store, packing, taken))
        self.key = folder.name
        self._pieces = CachedArray(folder / "pieces.bin", np.int64)
        self._ends = CachedArray(folder / "rows.bin", np.int64)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: int) -> Row:
        starts, lengths, goes_on = self.pieces(number).T
        ends = starts + lengths
        # Pieces that follow each other in the store are one run, which is read at once.
        is_new_run = starts[1:] != ends[:-1]
        borders = [0, *(np.flatnonzero(is_new_run) + 1), len(starts)]
        runs: list[Tokens] = []
        starts_in_runs = np.empty_like(starts)
        tokens_read = 0
        for first, stop in pairwise(borders):
            # One token more, since that is the last one's target.
            runs.append(self.store.stretch(int(starts[first]), int(ends[stop - 1]) + 1))
            starts_in_runs[first:stop] = tokens_read + starts[first:stop] - starts[first]
            tokens_read += len(runs[-1].ids)
        return make_row(end_to_end(runs), starts_in_runs, lengths, goes_on, self.cross_document)

    def pieces(self, number: int) -> np.ndarray:
        first, last = [0, *self._ends.read(max(0, number - 1), number + 1).tolist()][-2:]
        return self._pieces.read(3 * first, 3 * last).reshape(-1, 3)


def make_row(
    tokens: Tokens,
    starts: np.ndarray,
    lengths: np.ndarray,
    goes_on: np.ndarray,
    cross_document: bool,
) -> Row:
    """A row of pieces of `tokens`. Targets are shifted here, before anything is cut.

    Piece n has `lengths[n]` tokens from `starts[n]` on. Unless its example `goes_on`, its last
    token has no target.
    """
    labels = tokens.ids if tokens.labels is None else tokens.labels
    ends = lengths.cumsum()  # of each piece, in the row
    positions = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)  # within each piece
    index = positions + np.repeat(starts, lengths)  # of each of the row's tokens, in `tokens`
    targets = labels.take(index + 1, mode="clip")
    targets[ends[goes_on == 0] - 1] = NO_TARGET
    if cross_document:
        positions = np.arange(len(index))
        targets[ends[:-1] - 1] = labels[starts[1:]]
    row = {"input_ids": tokens.ids[index], "targets": targets, "positions": positions}
    for name, values in tokens.fields.items():
        # A token's side is its own. Any other field has the number of the token's target.
        row[name] = values.take(index if name == SIDE else index + 1, mode="clip")
    if tokens.record:
        row[RECORD] = np.frombuffer(packed(tokens.record), np.uint8)
    return with_attachments(with_positions_by_side(row), tokens.attachments, index)


def with_positions_by_side(row: Row) -> Row:
    """Positions start again at each of an example's documents."""
    if SIDE in row:
        index = np.arange(len(row[SIDE]))
        opens = (row["positions"] == 0) | (np.diff(row[SIDE], prepend=0) > 0)
        row["positions"] = index - np.maximum.accumulate(np.where(opens, index, 0))
    return row


def _write(
    folder: Path, store: Store, packing: Packing, taken: AlreadyRead | None
) -> dict[str, Any]:
    counts = Counter(dict.fromkeys(["examples", "overlong", "tokens", "targets", "idle"], 0))
    examples = _joined(islice(_selected(store, packing), packing.max_samples))
    examples = _without(examples, taken.find()) if taken else examples
    rows: Iterable[list[Piece]]

    def most_from(start: int, length: int) -> int:
        """How many of `length` tokens a piece may have, so that it parts no attachment."""
        if store.attachments is None:
            return length
        return store.attachments.cut_before(start + length, packing.seq_length) - start

    if packing.method == "concat":
        rows = _concatenate(examples, packing.seq_length, counts, most_from)
    elif packing.method == "whole":
        fit = _best_fit if packing.reorders else _next_fit
        rows = fit(_shorten(examples, packing, counts, most_from), packing.seq_length)
    else:
        rows = ([piece] for piece in _shorten(examples, packing, counts, most_from))
    written = 0
    with (
        (folder / "pieces.bin").open("wb") as piece_file,
        (folder / "rows.bin").open("wb") as row_file,
    ):
        for row in rows:
            written += len(row)
            piece_file.write(pack(f"{3 * len(row)}q", *chain.from_iterable(row)))
            row_file.write(pack("q", written))
            counts["tokens"] += sum(length for _, length, _ in row)
            targets = [
                store.count_labels(start + 1, start + size + more) for start, size, more in row
            ]
            counts["targets"] += sum(targets)
            counts["idle"] += 0 if packing.method == "concat" else targets.count(0)
    return dict(counts)


def _without(examples: Iterable[tuple[int, int]], taken: np.ndarray) -> Iterator[tuple[int, int]]:
    """What is left of each example. A part keeps the token after it, which is its last target."""
    stretches = chain(taken[taken[:, 0].argsort()], [(math.inf, math.inf)])
    first, last = next(stretches)
    for start, length in examples:
        end = start + length
        is_cut = first < start + length
        while first < end:
            if first > start:
                yield start, int(first) + 1 - start
            start = max(start, int(last))
            first, last = next(stretches)
        if end - start > (1 if is_cut else 0):  # a lone last token has been a target already
            yield start, end - start


def _selected(store: Store, packing: Packing) -> Iterator[tuple[int, int, bool]]:
    """The start and end of each example on this side of the holdout, and whether it joins on."""
    share, start = packing.holdout, 0
    for first in range(0, len(store.ends), _WINDOW):
        window = (each.read(first, first + _WINDOW).tolist() for each in (store.ends, store.joins))
        for number, (end, joins) in enumerate(zip(*window, strict=True), first):
            held_out = int((number + 1) * share + 0.5) > int(number * share + 0.5)
            if held_out == packing.takes_held_out:
                yield start, end, joins
            start = end


def _joined(parts: Iterable[tuple[int, int, bool]]) -> Iterator[tuple[int, int]]:
    """Each document's start and length. A text's parts are one, up to a gap of the holdout's."""
    first = last = 0
    for start, end, joins in parts:
        if not joins or start != last:
            if last > first:
                yield first, last - first
            first = start
        last = end
    if last > first:
        yield first, last - first


def _concatenate(
    examples: Iterable[tuple[int, int]], width: int, counts: Counter[str], most_from: _Most
) -> Iterator[list[Piece]]:
    row: list[Piece] = []
    room = width
    for start, length in examples:
        counts["examples"] += 1
        while length:
            if taken := most_from(start, min(length, room)):
                row.append((start, taken, taken < length))
            start = start + taken
            length = length - taken
            room = room - taken
            if length or not room:
                yield row
                row, room = [], width
    if width - room > 1:  # a lone last token has been a target already, and has none itself
        yield row


def _shorten(
    examples: Iterable[tuple[int, int]], packing: Packing, counts: Counter[str], most_from: _Most
) -> Iterator[Piece]:
    width = packing.seq_length
    for start, length in examples:
        counts["examples"] += 1
        overlong = length > width + 1  # the last token is only a target, and needs no room
        counts["overlong"] += overlong
        if overlong and packing.overlong == "drop":
            continue
        is_split = overlong and packing.overlong == "split"
        while True:
            taken = most_from(start, min(width, length))
            yield start, taken, taken < length
            start, length = start + taken, length - taken
            if not is_split or length < 2:
                break


def _next_fit(pieces: Iterator[Piece], width: int) -> Iterator[list[Piece]]:
    row: list[Piece] = []
    room = width
    for piece in pieces:
        if piece[1] > room:
            yield row
            row, room = [], width
        row.append(piece)
        room -= piece[1]
    if row:
        yield row


def _best_fit(pieces: Iterator[Piece], width: int) -> Iterator[list[Piece]]:
    """Longest first, each into the fullest row that still has room."""
    while window := list(islice(pieces, _WINDOW)):
        rows: list[list[Piece]] = []
        rooms: list[tuple[int, int]] = []
        for piece in sorted(window, key=lambda each: -each[1]):
            at = bisect_left(rooms, (piece[1], 0))
            room, number = rooms.pop(at) if at < len(rooms) else (width, len(rows))
            if number == len(rows):
                rows.append([])
            rows[number].append(piece)
            insort(rooms, (room - piece[1], number))
        yield from rows
