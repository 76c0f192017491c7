"""RMSNorm."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.model.precision import at_least_fp32
from lightron_core.parameters import Init, declare


def _normalised(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """With the factor of each token."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=weight.dtype)
    scale = (norm.square() / x.shape[-1] + eps).rsqrt()
    return (x * scale).mul_(weight).to(x.dtype), scale


class _RmsNorm(torch.autograd.Function):
    """For the CPU, where torch has no fused kernel: half the passes, and only the input saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, scale = _normalised(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = gradient.to(weight.dtype) * x
        weight_gradient = scale.flatten() @ product.flatten(0, -2)
        pull = (product @ weight).unsqueeze(-1) * scale.square() / x.shape[-1]
        x_gradient = torch.mul(gradient, weight, out=product).addcmul_(x, pull, value=-1)
        return x_gradient.mul_(scale).to(x.dtype), weight_gradient, None


class RmsNorm(nn.Module):
    """Scales by `offset + weight`, which starts at 1."""

    weight: Tensor

    def __init__(self, dim: tuple[str, int], eps: float, offset: float = 0.0) -> None:
        super().__init__()
        declare(self, "weight", [dim], Init(mean=1.0 - offset))
        self.eps = eps
        self.offset = offset
        self.width = dim[1]
        self.sum: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        # Rounded as `fsdp2` would round it, so that bf16 computes alike under every stack.
        weight = self.weight.to(x.dtype).to(at_least_fp32(x.dtype))
        weight = weight + self.offset if self.offset else weight
        if self.sum:
            squares = self.sum(x.to(weight.dtype).square().sum(-1, keepdim=True))
            return (x * (squares / self.width + self.eps).rsqrt() * weight).to(x.dtype)
        if x.is_cpu and not torch.compiler.is_compiling():
            if not torch.is_grad_enabled():
                return _normalised(x, weight, self.eps)[0]
            return _RmsNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), self.eps)
