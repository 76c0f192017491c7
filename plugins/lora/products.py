"""An adapter's two products, each of which adds its result within a matmul."""

from typing import Any

import torch
from torch import Tensor, nn

from lightron_core.api.family import Linear
from lightron_core.api.kernels import (
    add_weight_gradient,
    bypasses_autograd,
    count_forward_hooks,
    rounded,
)


def branch(down: Linear, x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `down(x)`, with one pass fewer in backward. Give this `x` to one matmul alone."""
    if _is_plain_product(down) and x.requires_grad:
        return _BranchLinear.apply(x, down.weight, down.backlog)
    return x, down(x)


def add_to(up: Linear, total: Tensor, x: Tensor, scale: float) -> Tensor:
    """`total + scale * up(x)`, which may overwrite `total`."""
    if _is_plain_product(up) and total.is_contiguous():
        return _AddLinear.apply(total, x, up.weight, up.backlog, scale)
    return total + up(x * scale)


def is_left_alone(base: nn.Module) -> bool:
    """Only the adapter's two hooks see its result and its input's gradient, so both may change."""
    is_usual = type(base).forward in (Linear.forward, nn.Linear.forward)
    return is_usual and "forward" not in vars(base) and count_forward_hooks(base) == (1, 1)


def _is_plain_product(module: Linear) -> bool:
    """Nothing compiles, watches or changes what it computes."""
    if torch.compiler.is_compiling() or any(count_forward_hooks(module)):
        return False
    is_changed = "forward" in vars(module) or module.matmul is not torch.matmul
    return bypasses_autograd(module.weight) and not is_changed


class _AddLinear(torch.autograd.Function):
    """total += scale * x @ weight.T, within the matmul. It is meant for a narrow `x`."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        ctx.weight, (ctx.backlog, ctx.scale) = weight, rest
        ctx.save_for_backward(x)
        ctx.mark_dirty(total)
        matrix = rounded(weight, x.dtype)
        total.flatten(0, -2).addmm_(x.flatten(0, -2), matrix.T, alpha=ctx.scale)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [x], weight = ctx.saved_tensors, ctx.weight
        if weight.requires_grad:
            add_weight_gradient(weight, ctx.backlog, torch.matmul, gradient, x, ctx.scale)
        rows = gradient.flatten(0, -2)
        matrix = rounded(weight, x.dtype)
        x_gradient = torch.addmm(x.flatten(0, -2), rows, matrix, beta=0, alpha=ctx.scale)
        return gradient, x_gradient.view_as(x), None, None, None


class _BranchLinear(torch.autograd.Function):
    """(x, x @ weight.T). In backward the product's share is added within the matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backlog: Any) -> tuple[Tensor, Tensor]:
        ctx.weight, ctx.backlog = weight, backlog
        ctx.save_for_backward(x)
        return x.view_as(x), x @ rounded(weight, x.dtype).T

    @staticmethod
    def backward(ctx: Any, total: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [x], weight = ctx.saved_tensors, ctx.weight
        if weight.requires_grad:
            add_weight_gradient(weight, ctx.backlog, torch.matmul, gradient, x)
        total = total.contiguous()
        total.flatten(0, -2).addmm_(gradient.flatten(0, -2), rounded(weight, x.dtype))
        return total, None, None
