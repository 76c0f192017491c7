"""Attention's kernels, fastest first. Each has `forward` and `backward` as in tiles.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightron_core.batches import PADDING, Places
from lightron_core.model import gpu
from lightron_core.model.attention import cudnn, flash, flash4, tiles
from lightron_core.model.attention.flex import Flex
from lightron_core.model.attention.mask import Mask
from lightron_core.model.kernels import Kernel, Operation


class _OnFlash:
    """Runs `kernels` while torch's flash operators stand for one version of FlashAttention."""

    def __init__(self, kernels: Any, version: str | None) -> None:
        self._kernels, self._version = kernels, version
        self._select()

    def forward(self, *arguments: Any) -> Any:
        self._select()
        return self._kernels.forward(*arguments)

    def backward(self, *arguments: Any) -> Any:
        self._select()
        return self._kernels.backward(*arguments)

    def _select(self) -> None:
        registry = torch.nn.attention
        if registry.current_flash_attention_impl() == self._version:
            return
        if self._version:
            registry.activate_flash_attention_impl(self._version)
        else:
            registry.restore_flash_attention_impl()


def _load(kernels: Any, version: str | None, generations: range, device: torch.device) -> Any:
    is_there = gpu.has_bf16(device) and gpu.generation(device) in generations
    return _OnFlash(kernels, version) if is_there else None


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
    kernels: Any, draw: Callable[..., Tensor], head_dim: int, cap: float | None = None
) -> list[Tensor]:
    results = []
    for mask in _masks(cap):
        q, gradient = (draw(2, len(mask.queries.index), 4, head_dim) for _ in range(2))
        k, v = (draw(2, len(mask.keys.index), 2, head_dim) for _ in range(2))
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


ATTENTION = Operation(
    "attention",
    tiles,
    [
        Kernel("FlashAttention-3", partial(_load, flash, "FA3", range(9, 10))),
        Kernel("FlashAttention-4", flash4.load),
        Kernel("cuDNN and FlashAttention-2", partial(_load, cudnn, None, range(9, 99))),
        Kernel("FlashAttention-2", partial(_load, flash, None, range(8, 99)), is_assumed=True),
    ],
    _exercise,
)
CAPPED_ATTENTION = Operation(
    "capped attention",
    tiles,
    [Kernel("FlexAttention", lambda device: Flex() if gpu.has_bf16(device) else None)],
    partial(_exercise, cap=2.0),
)
