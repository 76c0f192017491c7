"""A micro-batch: rows of tokens, each of which knows its place in its row."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightron_core.attachments import ATTACHMENTS, attached_to
from lightron_core.released import in_extras

NO_TARGET = -100
PADDING = -1
SIDE, EXAMPLE_START = "side", "pair_start"
"""The fields of examples that have several documents: the number of a token's document within its
example, from 0, and the index in the row at which the example begins.
"""
COPIES = "copies"
"""The field of rows that have become one: [1, length, those rows], how often each had a token."""
START, BORROWED = "start", "borrowed"
"""In a row whose documents need not begin at position 0: `Places.document` and `.borrowed`."""
T = TypeVar("T")


class Places:  # no dataclass, which FSDP2 would search for tensors at every layer
    """Where tokens stand in their rows. Attention masks come from this alone, on the host."""

    borrowed: np.ndarray | None = None
    """For one row with shared prompts, [length, (start, stop)]: the indices at which another
    document has the tokens that come before each token's own.
    """
    sees_until: np.ndarray | None = None
    """[rows, length]: the last index that each token sees, in layers that let it look ahead."""
    sampling: Any = None
    """While a model writes: the `PromptPass` or `TokenPass` that this is."""

    def __init__(self, index: np.ndarray, document: np.ndarray, uncut: Places | None = None):
        self.index = index
        """[length], ascending: each column's index in the whole row."""
        self.document = document
        """[rows, length]: the index at which each token's document begins, or PADDING."""
        self.uncut = uncut
        """The places before the latest cut."""
        self._memo: dict[Hashable, Any] = {}

    def select(self, columns: Sequence[int]) -> Places:
        chosen = np.asarray(columns, dtype=np.int64)
        selected = Places(self.index[chosen], self.document[:, chosen], uncut=self)
        selected.borrowed = None if self.borrowed is None else self.borrowed[chosen]
        selected.sees_until = None if self.sees_until is None else self.sees_until[:, chosen]
        return selected

    @property
    def whole(self) -> Places:
        """The places before any cut."""
        return self.uncut.whole if self.uncut else self

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, worked out once for all the layers that ask."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def forget(self) -> None:
        """Drop what was remembered, so that a step's memory does not grow with its length."""
        self._memo.clear()
        if self.uncut:
            self.uncut.forget()


@dataclass(eq=False)
class Batch:
    """`fields` are [rows, length, ...] and are cut with the sequence; `extras` are for plugins.

    Every batch has the fields `input_ids`, `targets` (already shifted; NO_TARGET for no loss) and
    `positions` (within the document; PADDING on padding).
    """

    fields: dict[str, Tensor]
    places: Places
    extras: dict[str, Any] = field(default_factory=dict)
    """What a plugin's `shard_batch` has for its own later use. No cut touches it."""

    # A plugin may copy a batch from the three above, so these are stored among its extras.
    scored = in_extras("scored")
    """From `move_to` on: the flat indices of the tokens that have a target."""
    observed = in_extras("observed")
    """What the objective has kept of its second model's prediction."""
    attachments = in_extras(ATTACHMENTS)
    """If it has any: those of each whole row, by the index of their first tokens."""

    def __getitem__(self, name: str) -> Tensor:
        return self.fields[name]

    @property
    def length(self) -> int:
        return len(self.places.index)

    @property
    def opens_example(self) -> Tensor:
        """With the field SIDE: True at the first token of each example."""
        opens = torch.from_numpy(self.places.document == self.places.index)
        return to_device(opens, self[SIDE].device) & (self[SIDE] == 0)

    def keep(self, columns: Sequence[int]) -> None:
        """Keep only these columns, in ascending order, of every field."""
        chosen = torch.tensor(columns, dtype=torch.long)
        self.fields = {name: values[:, chosen] for name, values in self.fields.items()}
        self.places = self.places.select(columns)

    def add_field(self, name: str, values: Tensor, pad_value: float) -> None:
        """Add a per-token field, which takes `pad_value` wherever the batch has padding."""
        padding = torch.from_numpy(self.places.document == PADDING)
        self.fields[name] = values.clone()
        self.fields[name][padding] = pad_value

    def move_to(self, device: torch.device) -> None:
        # Found here, on the host, so that no forward pass has to wait for the device.
        self.scored = (self["targets"].flatten() != NO_TARGET).nonzero().flatten()
        for group in (self.fields, self.extras):
            for name, value in group.items():
                if isinstance(value, Tensor):
                    group[name] = to_device(value, device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without making the host wait for it."""
    if device.type == "cuda" and torch.cuda.is_available():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


Row = dict[str, np.ndarray]
_PAD_VALUES = {"input_ids": 0, "targets": NO_TARGET, "positions": PADDING}


def collate(rows: Sequence[Row], multiple: int, extra_fields: Sequence[str] = ()) -> Batch:
    """Pad `rows` to the longest, rounded up to `multiple`. No rows give one row of padding.

    `extra_fields` hold a number for each token, and 0 on padding.
    """
    longest = max((len(row["input_ids"]) for row in rows), default=1)
    shape = len(rows) or 1, math.ceil(longest / multiple) * multiple
    arrays = {name: np.full(shape, value, dtype=np.int64) for name, value in _PAD_VALUES.items()}
    arrays |= {name: np.zeros(shape, dtype=np.float32) for name in extra_fields}
    for number, row in enumerate(rows):
        for name, values in row.items():
            if name in (COPIES, START, BORROWED):
                arrays[name] = np.zeros((*shape, *values.shape[1:]), values.dtype)
            if name != ATTACHMENTS:
                arrays[name][number, : len(values)] = values
    index = np.arange(shape[1])
    positions = arrays["positions"]
    starts = arrays.pop(START, index - positions)
    places = Places(index, np.where(positions == PADDING, PADDING, starts))
    if BORROWED in arrays:
        [places.borrowed] = arrays.pop(BORROWED)
    if SIDE in arrays:
        opens = (places.document == index) & (arrays[SIDE] == 0)
        arrays[EXAMPLE_START] = np.maximum.accumulate(np.where(opens, index, 0), axis=1)
    batch = Batch({name: torch.from_numpy(array) for name, array in arrays.items()}, places)
    if any(attached := list(map(attached_to, rows))):
        batch.attachments = attached
    return batch
