"""FlashAttention-4, from the `flash` extra, in the place of torch's operators in flash.py.

torch 2.11 has a bridge to it, which drops the window in backward and expects fewer results.
"""

from typing import Any

import torch
from torch import Tensor

from lightron_core.api.kernels import generation, has_bf16
from lightron_plugins.kernels.attention import flash
from lightron_plugins.kernels.torch_private import flash4_functions

_LENGTHS = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"


class Flash4:
    def __init__(self, interface: Any) -> None:
        self._functions = flash4_functions(interface)

    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return flash.forward(*arguments, kernel=self._forward)  # type: ignore[misc]

    def backward(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        return flash.backward(*arguments, kernel=self._backward)  # type: ignore[misc]

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **window: int) -> Any:
        return self._functions[0](q, k, v, return_lse=True, **_named(rest, window))

    def _backward(self, gradient: Tensor, *arguments: Any, **window: int) -> Any:
        q, k, v, out, lse, *rest = arguments
        return self._functions[1](q, k, v, out, gradient, lse, **_named(rest, window))


def _named(rest: Any, window: dict[str, int]) -> dict[str, Any]:
    """`rest` are torch's arguments: the four lengths, the dropout, and whether it is causal."""
    sizes = {side: size for side, size in window.items() if size >= 0}
    return dict(zip(_LENGTHS, rest[:4], strict=True)) | {"causal": rest[5]} | sizes


def load(device: torch.device) -> Flash4 | None:
    if not (has_bf16(device) and generation(device) in (9, 10)):
        return None
    from flash_attn.cute import interface

    return Flash4(interface)
