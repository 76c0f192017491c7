"""Matrix products whose weight gradients are added in place, at once or later.

Autograd would make each weight's gradient afresh and add it in a second pass. Doing it here saves
that pass, keeps the sum in the weight's precision, and lets a schedule split backward in two.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.engine.gradients import gradient_dtype
from lightron_core.engine.opaque import opaque
from lightron_core.engine.protocols import Backlog
from lightron_core.model import gpu
from lightron_core.parameters import Init, declare

Dim = tuple[str, int]


def bypasses_autograd(weight: Tensor) -> bool:
    """Whether `weight.grad` may be written directly: only if nobody is watching the weight."""
    if torch.compiler.is_compiling():
        return False
    return weight.is_leaf and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`total + left @ right` in `dtype`: in place, or without zeros to start from."""
    if total is None:
        return (left @ right).to(dtype)
    if total.dtype == left.dtype:
        return total.addmm_(left, right)
    if left.dtype == torch.bfloat16 and gpu.adds_bf16_products_in_fp32(left.device):
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.add_(left @ right)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backlog: Backlog) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.backlog = weight, backlog
        return x @ weight.to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        [x], weight = ctx.saved_tensors, ctx.weight

        def add_weight_gradient() -> None:
            left, right = gradient.flatten(0, -2).T, x.flatten(0, -2)
            weight.grad = add_product(weight.grad, left, right, gradient_dtype(weight))

        if weight.requires_grad:
            ctx.backlog.submit(add_weight_gradient)
        return gradient @ weight.to(x.dtype), None, None


class Linear(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, inputs: Dim, outputs: Dim, init: Init, *, bias: bool = False, added: bool = False
    ) -> None:
        super().__init__()
        declare(self, "weight", [outputs, inputs], init, added=added)
        if bias:
            declare(self, "bias", [outputs], Init(), added=added)
        else:
            self.bias = None
        self.adds_bias = True
        """False on all but one of the ranks whose outputs are summed."""
        self.backlog = Backlog()

    def forward(self, x: Tensor) -> Tensor:
        # A compiled graph differentiates an opaque call only if an input needs it.
        is_opaque = hasattr(self, "_carrier") and x.requires_grad
        if torch.compiler.is_compiling() and not is_opaque:
            y = F.linear(x, self.weight.to(x.dtype))
        else:
            y = self._multiply(x)
        return y + self.bias.to(y.dtype) if self.bias is not None and self.adds_bias else y

    @opaque(like=lambda self, x: x.new_empty(*x.shape[:-1], self.weight.shape[0]))
    def _multiply(self, x: Tensor) -> Tensor:
        if bypasses_autograd(self.weight):
            return _Linear.apply(x, self.weight, self.backlog)
        return F.linear(x, self.weight.to(x.dtype))
