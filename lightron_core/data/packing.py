"""Arranges a source's examples in rows.

pieces.bin lists stretches of the token store as (start, length, whether the example goes on), and
rows.bin the piece at which each row ends; both int64. So a row costs the same in any corpus.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from struct import pack
from typing import Any

import numpy as np

from lightron_core.batches import NO_TARGET, SIDE, Row
from lightron_core.cache import CachedArray, cached
from lightron_core.data.tokens import TokenStore

Piece = tuple[int, int, bool]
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


class PackedRows:
    def __init__(self, store: TokenStore, packing: Packing, cross_document: bool) -> None:
        self.store, self._cross_document = store, cross_document
        key = [store.key, asdict(packing)]
        folder, self.facts = cached("rows", key, lambda path: _write(path, store, packing))
        self._pieces = CachedArray(folder / "pieces.bin", np.int64)
        self._ends = CachedArray(folder / "rows.bin", np.int64)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, number: int) -> Row:
        first, last = [0, *self._ends.read(max(0, number - 1), number + 1).tolist()][-2:]
        starts, lengths, goes_on = self._pieces.read(3 * first, 3 * last).reshape(-1, 3).T
        ends = lengths.cumsum()
        positions = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
        index = positions + np.repeat(starts, lengths)
        ids, labels = self._checked_tokens(starts, starts + lengths)
        targets = labels.take(index + 1, mode="clip")
        targets[ends[goes_on == 0] - 1] = NO_TARGET
        if self._cross_document:
            positions = np.arange(len(index))
            targets[ends[:-1] - 1] = labels[starts[1:]]
        row = {"input_ids": ids[index], "targets": targets, "positions": positions}
        for name, values in self.store.fields.items():
            row[name] = values.unchecked.take(index + (name != SIDE), mode="clip")
        return with_positions_by_side(row)

    def _checked_tokens(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
        """The store's ids and labels, checked in these stretches and the token after each."""
        gaps = np.flatnonzero(starts[1:] != stops[:-1])
        for start, stop in zip(starts[[0, *gaps + 1]], stops[[*gaps, -1]], strict=True):
            for array in {self.store.ids, self.store.labels, *self.store.fields.values()}:
                array.read(start, stop + 1)
        return self.store.ids.unchecked, self.store.labels.unchecked


def with_positions_by_side(row: Row) -> Row:
    """The two answers of a pair are documents of their own."""
    if SIDE in row:
        index = np.arange(len(row[SIDE]))
        opens = (row["positions"] == 0) | (np.diff(row[SIDE], prepend=0) > 0)
        row["positions"] = index - np.maximum.accumulate(np.where(opens, index, 0))
    return row


def _write(folder: Path, store: TokenStore, packing: Packing) -> dict[str, Any]:
    if store.has_labels:
        store.labels.read()
    counts = Counter(dict.fromkeys(["examples", "overlong", "tokens", "targets", "idle"], 0))
    examples = _joined(islice(_selected(store, packing), packing.max_samples))
    if packing.method == "concat":
        rows = _concatenate(examples, packing.seq_length, counts)
    else:
        pieces = _shorten(examples, packing, counts)
        fit = _best_fit if packing.reorders else _next_fit
        rows = (
            fit(pieces, packing.seq_length) if packing.method == "whole" else ([p] for p in pieces)
        )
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
            targets = [_targets_in(store, piece) for piece in row]
            counts["targets"] += sum(targets)
            counts["idle"] += 0 if packing.method == "concat" else targets.count(0)
    return dict(counts)


def _targets_in(store: TokenStore, piece: Piece) -> int:
    start, length, goes_on = piece
    labels = store.labels.unchecked[start + 1 : start + length + goes_on]
    return int(np.count_nonzero(labels != NO_TARGET)) if store.has_labels else len(labels)


def _selected(store: TokenStore, packing: Packing) -> Iterator[tuple[int, int, bool]]:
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
    examples: Iterable[tuple[int, int]], width: int, counts: Counter[str]
) -> Iterator[list[Piece]]:
    row: list[Piece] = []
    room = width
    for start, length in examples:
        counts["examples"] += 1
        while length:
            taken = min(length, room)
            row.append((start, taken, taken < length))
            start, length, room = start + taken, length - taken, room - taken
            if not room:
                yield row
                row, room = [], width
    if width - room > 1:  # a lone last token has been a target already, and has none itself
        yield row


def _shorten(
    examples: Iterable[tuple[int, int]], packing: Packing, counts: Counter[str]
) -> Iterator[Piece]:
    width = packing.seq_length
    for start, length in examples:
        counts["examples"] += 1
        overlong = length > width + 1  # the last token is only a target, and needs no room
        counts["overlong"] += overlong
        if overlong and packing.overlong == "drop":
            continue
        for offset in (
            range(0, length - 1, width) if overlong and packing.overlong == "split" else [0]
        ):
            yield start + offset, min(width, length - offset), length - offset > width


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
