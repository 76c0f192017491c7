"""Whether the ranks that hold the same weight still have the same bits."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(weight: Tensor) -> Tensor:
    """The sums of its rows' and its columns' bits. It is made where the weight is, and is small.

    One sum over all would miss roundings that go up as often as down.
    """
    bits = torch.atleast_2d(weight.view(_INTEGERS[weight.element_size()])).flatten(0, -2)
    return torch.cat([bits.sum(dim, dtype=bits.dtype) for dim in (0, 1)])


def checksum(on_host: Tensor) -> int:
    return zlib.crc32(on_host.numpy().data)


def drifted(checksums_by_rank: Sequence[Mapping[Key, int]]) -> dict[Key, tuple[int, int]]:
    """The weights whose copies differ, each with two ranks that disagree on it."""
    seen: dict[Key, tuple[int, int]] = {}
    found: dict[Key, tuple[int, int]] = {}
    for rank, checksums in enumerate(checksums_by_rank):
        for key, own in checksums.items():
            first, expected = seen.setdefault(key, (rank, own))
            if own != expected:
                found.setdefault(key, (first, rank))
    return found
