"""Matrix products whose weight gradients are added in place, at once or later.

Autograd would make each weight's gradient afresh and add it in a second pass. Doing it here saves
that pass, keeps the sum in the weight's precision, and lets a schedule split backward in two.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.engine.gradients import gradient_dtype
from lightron_core.engine.opaque import as_side_effect, opaque, run_side_effect
from lightron_core.engine.protocols import Backlog
from lightron_core.engine.rounding import rounded
from lightron_core.model import onednn
from lightron_core.model.kernels import Kernel, Operation
from lightron_core.parameters import Init, declare

Dim = tuple[str, int]


def bypasses_autograd(weight: Tensor) -> bool:
    """Whether `weight.grad` may be written directly: only if nobody is watching the weight."""
    if torch.compiler.is_compiling():
        return False
    return weight.is_leaf and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _add_in_two_passes(total: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    return total.add_(left @ right, alpha=scale)


def _add_in_the_kernel(total: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.addmm(total, left, right, out_dtype=total.dtype, alpha=scale, out=total)


ACCUMULATION = Operation(
    "fp32 sums of products",
    _add_in_two_passes,
    [Kernel("cuBLAS", lambda _: _add_in_the_kernel, is_assumed=True)],
    lambda add, draw: [add(draw(24, 40).float(), draw(37, 24).T, draw(37, 40), 0.5)],
)


def add_product(
    total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype, scale: float = 1
) -> Tensor:
    """`total + scale * left @ right` in `dtype`: in place, or without zeros to start from."""
    if total is None:
        product = (left @ right).to(dtype)
        return product if scale == 1 else product.mul_(scale)
    if total.dtype == left.dtype:
        return total.addmm_(left, right, alpha=scale)
    return ACCUMULATION.on(left)(total, left, right, scale)


def _submit_weight_gradient(
    weight: Tensor, backlog: Backlog, matmul: Any, gradient: Tensor, x: Tensor, scale: float = 1
) -> None:
    def add() -> None:
        left = gradient.flatten(0, -2).T
        right = x.flatten(0, -2)
        if matmul is torch.matmul:
            weight.grad = add_product(weight.grad, left, right, gradient_dtype(weight), scale)
        elif weight.grad is None:
            weight.grad = matmul(left, right).to(gradient_dtype(weight))
        else:
            weight.grad += matmul(left, right)

    backlog.submit(add)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, module: "Linear") -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        ctx.backlog = module.backlog
        ctx.matmul = module.matmul
        if ctx.matmul is torch.matmul and onednn.is_faster(x, weight):
            ctx.matmul = onednn.matmul
        return ctx.matmul(x, rounded(weight, x.dtype).T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        [x], weight = ctx.saved_tensors, ctx.weight
        if x is not None:
            _submit_weight_gradient(weight, ctx.backlog, ctx.matmul, gradient, x)
        if not ctx.needs_input_grad[0]:
            return None, None, None
        return ctx.matmul(gradient, rounded(weight, gradient.dtype)), None, None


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
            _submit_weight_gradient(weight, ctx.backlog, torch.matmul, gradient, x, ctx.scale)
        rows = gradient.flatten(0, -2)
        matrix = rounded(weight, x.dtype)
        x_gradient = torch.addmm(x.flatten(0, -2), rows, matrix, beta=0, alpha=ctx.scale)
        return gradient, x_gradient.view_as(x), None, None, None


class _BranchLinear(torch.autograd.Function):
    """(x, x @ weight.T). In backward the product's share is added within the matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backlog: Backlog) -> tuple[Tensor, Tensor]:
        ctx.weight, ctx.backlog = weight, backlog
        ctx.save_for_backward(x)
        return x.view_as(x), x @ rounded(weight, x.dtype).T

    @staticmethod
    def backward(ctx: Any, total: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [x], weight = ctx.saved_tensors, ctx.weight
        if weight.requires_grad:
            _submit_weight_gradient(weight, ctx.backlog, torch.matmul, gradient, x)
        total = total.contiguous()
        total.flatten(0, -2).addmm_(gradient.flatten(0, -2), rounded(weight, x.dtype))
        return total, None, None


class _GraphLinear(torch.autograd.Function):
    """`_Linear` in a compiled graph. Only the weight's gradient leaves the graph for Python."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, add_gradient: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrix, add_gradient)
        return F.linear(x, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, matrix, add_gradient = ctx.saved_tensors
        run_side_effect(add_gradient, gradient, x)
        return gradient @ matrix, None, None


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
        self.matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul
        """The seam for its three products: forward, and both of backward."""
        self.operations: list[tuple[Any, ...]] = [(ACCUMULATION,)]
        self._graph_inputs: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        y = self._multiply_in_graph(x) if torch.compiler.is_compiling() else self._multiply(x)
        return y + self.bias.to(y.dtype) if self.bias is not None and self.adds_bias else y

    def branch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` and `self(x)`, with one pass fewer in backward. Give this `x` to one matmul alone."""
        if self._is_plain_product() and x.requires_grad:
            return _BranchLinear.apply(x, self.weight, self.backlog)
        return x, self(x)

    def add_to(self, total: Tensor, x: Tensor, scale: float = 1) -> Tensor:
        """`total + scale * self(x)`, which may overwrite `total`."""
        if self._is_plain_product() and total.is_contiguous():
            return _AddLinear.apply(total, x, self.weight, self.backlog, scale)
        return total + self(x * scale) if self.bias is None else total + self(x) * scale

    def _is_plain_product(self) -> bool:
        """Nothing compiles, watches or changes what it computes."""
        if torch.compiler.is_compiling():
            return False
        is_hooked = self._forward_hooks or self._forward_pre_hooks or "forward" in vars(self)
        is_plain = self.bias is None and self.matmul is torch.matmul
        return is_plain and bypasses_autograd(self.weight) and not is_hooked

    def _offer_to_graph(self, dtype: torch.dtype) -> None:
        """Before a compiled call: the weight, its copy in `dtype`, and what adds its gradient."""
        weight = self.weight
        if self.matmul is torch.matmul and bypasses_autograd(weight):
            add = partial(_submit_weight_gradient, weight, self.backlog, torch.matmul)
            inputs = weight, rounded(weight, dtype).detach(), as_side_effect(add)
            vars(self)["_graph_inputs"] = inputs

    def _multiply_in_graph(self, x: Tensor) -> Tensor:
        # A graph has a backward pass for a product only if an input of the graph needs it.
        if not hasattr(self, "_carrier") or (torch.is_grad_enabled() and not x.requires_grad):
            return F.linear(x, self.weight.to(x.dtype))
        if self._graph_inputs:
            weight, matrix, add_gradient = self._graph_inputs
            if weight is self.weight and matrix.dtype == x.dtype:
                if weight.requires_grad and torch.is_grad_enabled():
                    return _GraphLinear.apply(x, matrix, add_gradient)
                return F.linear(x, matrix)
        return self._multiply(x)

    @opaque(like=lambda self, x: x.new_empty(*x.shape[:-1], self.weight.shape[0]))
    def _multiply(self, x: Tensor) -> Tensor:
        if bypasses_autograd(self.weight):
            return _Linear.apply(x, self.weight, self)
        return F.linear(x, self.weight.to(x.dtype))
