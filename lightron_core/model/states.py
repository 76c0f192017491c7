"""What token mixers go on from while a model writes: a state for each answer, in its slot.

A pass of sampling has one row, and one of two forms. It reads whole prompts, as documents, and
leaves their states. Or it has one token of each answer, that of slot n in column n.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightron_core.attachments import Attached


class States:
    """A tensor for each thing that a token mixer keeps, made when it first asks."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots = slots
        self.length = length
        """The most tokens that a slot is given."""
        self._tensors: dict[Hashable, Tensor] = {}
        self._windows: dict[Hashable, int | None] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def constant(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()`, which depends on the weights alone, worked out once for all passes."""
        if key not in self._constants:
            self._constants[key] = compute()
        return self._constants[key]

    def fixed(self, key: Hashable, shape: Sequence[int], like: Tensor) -> Tensor:
        """[slots, *shape], for a state whose size does not depend on the tokens so far."""
        if key not in self._tensors:
            self._tensors[key] = like.new_zeros(self.slots, *shape)
        return self._tensors[key]

    def by_token(self, key: Hashable, like: Tensor, window: int | None) -> Tensor:
        """[slots, heads, columns, width], for tokens like [..., heads, width].

        Position p has column p % columns, so a window keeps only the latest.
        """
        self._windows[key] = window
        columns = min(self.length, window or self.length)
        return self.fixed(key, (like.shape[-2], columns, like.shape[-1]), like)

    def copy(self, source: int, targets: slice, tokens: int) -> None:
        """Give other slots the state of one that has had so many `tokens`."""
        for key, tensor in self._tensors.items():
            used = tensor[:, :, :tokens] if key in self._windows else tensor
            used[targets] = used[source]

    def slot_bytes(self, length: int) -> int:
        """What one slot would take with room for `length` tokens."""
        total = 0
        for key, tensor in self._tensors.items():
            size = math.prod(tensor.shape[1:]) * tensor.element_size()
            if key in self._windows:
                size = size // tensor.shape[2] * min(length, self._windows[key] or length)
            total += size
        return total


class PromptSlot(NamedTuple):
    columns: slice
    slot: int


@dataclass(frozen=True)
class PromptPass:
    """Token mixers compute as in training, and leave each prompt's state in its slot."""

    states: States
    prompts: Sequence[PromptSlot]


@dataclass(frozen=True)
class TokenPass:
    """Token mixers take one more token in each of the first slots."""

    states: States
    positions: Tensor
    """[those slots]. Further columns of the row are padding."""
    reach: int
    """No position is this high. Like the number of slots it is rounded up, so shapes are few."""
    attachments: Sequence[Attached] = ()
    """Those of each slot's prompt."""

    def padded(self, values: Tensor, like: Tensor) -> Tensor:
        """[slots, ...] as a row with as many columns as `like` has."""
        if missing := like.shape[1] - len(values):
            values = torch.cat([values, values.new_zeros(missing, *values.shape[1:])])
        return values.unsqueeze(0)


SamplingPass = PromptPass | TokenPass
