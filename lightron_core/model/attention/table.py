"""Attention as an operation. A kernel for it has `forward` and `backward` as in tiles.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightron_core.batches import PADDING, Places
from lightron_core.model.attention import tiles
from lightron_core.model.attention.mask import Mask, blank_result
from lightron_core.model.kernels import Operation


def _masks(cap: float | None) -> list[Mask]:
    """Whole rows; documents with padding, with a window too; and a ring's blocks of those."""
    whole = Places(np.arange(256), np.zeros((2, 256), dtype=np.int64))
    starts = [[0] * 37 + [37] + [38] * 112, [0] * 131 + [PADDING] * 19]
    packed = Places(np.arange(150), np.array(starts))
    ends = packed.select([*range(40), *range(110, 150)])
    middle = packed.select(range(40, 110))
    pairs = [(whole, whole), (packed, packed), (ends, ends), (ends, middle), (middle, ends)]
    return [Mask(q, k, window, cap=cap) for q, k in pairs for window in (None, 50)]


def _exercise(
    kernels: Any, random: Callable[..., Tensor], head_dim: int, cap: float | None = None
) -> list[Tensor]:
    results = []
    for mask in _masks(cap):
        q, gradient = (random(2, len(mask.queries.index), 4, head_dim) for _ in range(2))
        k, v = (random(2, len(mask.keys.index), 2, head_dim) for _ in range(2))
        first, stop = mask.visible()
        sees = torch.from_numpy(first < stop).to(q.device)
        out, lse = kernels.forward(q, k, v, mask)
        results += [out[sees], lse[sees]]
        # As in a ring, the result that backward gets is merged with other keys'.
        merged = (
            (out / 2).masked_fill(~sees[..., None, None], 0),
            lse.masked_fill(~sees[..., None], 0) + 0.7,
        )
        results += kernels.backward(gradient * sees[..., None, None], q, k, v, *merged, mask)
    return results


class _ShapesOnly:
    @staticmethod
    def forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return blank_result(q, q.dtype)

    @staticmethod
    def backward(_: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(map(torch.zeros_like, arguments[:3]))


ATTENTION = Operation("attention", tiles, [], _exercise, shapes_only=_ShapesOnly)
CAPPED_ATTENTION = Operation(
    "capped attention", tiles, [], partial(_exercise, cap=2.0), shapes_only=_ShapesOnly
)


def kernels_for(q: Tensor, mask: Mask) -> Any:
    if not q.numel():  # a rank may have no heads
        return _ShapesOnly
    operation = CAPPED_ATTENTION if mask.cap else ATTENTION
    kernels = operation.on(q, q.shape[-1])
    # Only the plain form can draw the same dropout again in a ring's backward, or look ahead.
    return tiles if (mask.dropout or mask.looks_ahead) and kernels is not _ShapesOnly else kernels
