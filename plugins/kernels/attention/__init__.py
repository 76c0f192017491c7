"""Attention on a GPU. flash.py turns a mask into calls, which the other files' kernels share."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lightron_core.api.kernels import Kernel, KernelSet, Operation, generation, has_bf16, operations
from lightron_plugins.kernels.attention import cudnn, flash, flash4
from lightron_plugins.kernels.attention.flex import Flex


class GpuAttention(KernelSet):
    """FlashAttention 2, 3 and 4, cuDNN, and FlexAttention for scores with a cap."""

    priority = -1

    def offers(self) -> Iterator[tuple[Operation, Kernel]]:
        for kernel in (
            Kernel("FlashAttention-3", partial(_load, flash, "FA3", range(9, 10))),
            Kernel("FlashAttention-4", flash4.load),
            Kernel("cuDNN and FlashAttention-2", partial(_load, cudnn, None, range(9, 99))),
            Kernel("FlashAttention-2", partial(_load, flash, None, range(8, 99)), is_assumed=True),
        ):
            yield operations.attention, kernel
        flex = Kernel("FlexAttention", lambda device: Flex() if has_bf16(device) else None)
        yield operations.capped_attention, flex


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
    is_there = has_bf16(device) and generation(device) in generations
    return _OnFlash(kernels, version) if is_there else None
