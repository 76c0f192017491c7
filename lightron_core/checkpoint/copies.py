"""Whether the ranks that hold the same weight still have the same bits."""

import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightron_core.checkpoint.state import HeldTensor
from lightron_core.checkpoint.storage import WEIGHTS, Piece
from lightron_core.engine.context import Context

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(weight: Tensor) -> Tensor:
    """The sums of its rows' and its columns' bits. It is made where the weight is, and is small.

    One sum over all would miss roundings that go up as often as down.
    """
    bits = torch.atleast_2d(weight.view(_INTEGERS[weight.element_size()])).flatten(0, -2)
    return torch.cat([bits.sum(dim, dtype=bits.dtype) for dim in (0, 1)])


def must_be_equal(held: HeldTensor, ctx: Context) -> bool:
    """Under an inexact plugin, copies may differ."""
    return held.has_copies and held.piece.key.startswith(WEIGHTS) and not ctx.stack.inexact


def checksum(on_host: Tensor) -> int:
    return zlib.crc32(on_host.numpy().data)


def drift_among(checksums_by_rank: Sequence[Mapping[Piece, int]]) -> str | None:
    """Names the first weight whose copies differ, if there is one."""
    seen: dict[Piece, tuple[int, int]] = {}
    for rank, checksums in enumerate(checksums_by_rank):
        for piece, own in checksums.items():
            first, expected = seen.setdefault(piece, (rank, own))
            if own != expected:
                name = piece.key.removeprefix(WEIGHTS)
                return f"the copies of {name} on ranks {first} and {rank} have drifted apart"
    return None
