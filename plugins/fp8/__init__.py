"""Matmuls in fp8, for the projections in layers and for experts.

In each product, every row of the left factor and every column of the right is scaled to fill the
range of e4m3, and rounded. The sums are in fp32. Weights, gradients and the optimizer keep their
precision, and so do the embedding, the head, routers, and matrices narrower than 16.

Scales come from what a rank holds, so the result depends on the layout: the plugin is inexact.
Without fp8 hardware it rounds alike and multiplies as usual, which shows the effect on the loss.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core import (
    Context,
    Decoder,
    Experts,
    Kernel,
    Layer,
    Linear,
    Operation,
    Plugin,
    Trait,
    at_least_fp32,
    fused,
    hookimpl,
)

_FORMAT = torch.float8_e4m3fn
_STEP = 16  # the kernel takes multiples of this, in the sum's length and the result's width


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `x` in fp8, and for each the factor that restores its size."""
    exact = x.to(at_least_fp32(x.dtype))
    scales = exact.abs().amax(1, keepdim=True).clamp(min=1e-30) / torch.finfo(_FORMAT).max
    return (exact / scales).to(_FORMAT).contiguous(), scales


def _simulated(left: Tensor, right: Tensor) -> Tensor:
    rows, row_scales = quantise(left)
    columns, column_scales = quantise(right.T)
    product = rows.to(row_scales.dtype) @ columns.to(row_scales.dtype).T
    return product.mul_(row_scales).mul_(column_scales.T).to(left.dtype)


def _scaled(quantise: Any, left: Tensor, right: Tensor) -> Tensor:
    depth, width = right.shape
    if depth % _STEP or width % _STEP:
        left = F.pad(left, (0, -depth % _STEP))
        right = F.pad(right, (0, -width % _STEP, 0, -depth % _STEP))
    rows, row_scales = quantise(left)
    columns, column_scales = quantise(right.T)
    product = torch._scaled_mm(rows, columns.T, row_scales, column_scales.T, out_dtype=left.dtype)
    return product[:, :width]


def _load(device: torch.device) -> Any:
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    return partial(_scaled, fused(quantise)) if has_fp8 else None


def _exercise(multiply: Any, draw: Any) -> list[Tensor]:
    x, weight, gradient = draw(37, 48), draw(40, 48), draw(37, 40)
    return [multiply(x, weight.T), multiply(gradient, weight), multiply(gradient.T, x)]


PRODUCT = Operation("fp8 products", _simulated, [Kernel("scaled matmul", _load)], _exercise)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if not left.numel():
        return left @ right
    product = PRODUCT.on(left)(left.flatten(0, -2), right)
    return product if left.ndim == 2 else product.unflatten(0, left.shape[:-1]).detach()


class Fp8(Plugin):
    """Multiply in fp8 in layers' projections and experts. It is inexact."""

    inexact = True
    does = (Trait.ROUNDS_FORWARD,)
    needs_seams = True
    reads_declarations = True

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        ctx.work_factor *= 6667 / 8532  # torchtitan's tokens a second for an 8B, without and with
        for entry in ctx.ledger.held():
            owner: Any = entry.homes[0][0]
            is_wide = len(entry.shape) > 1 and min(entry.shape[-2:]) >= _STEP
            is_projection = entry.inside(Layer) and not {"scores", "rank"} & set(entry.dims)
            is_linear = isinstance(owner, Linear) and is_wide and is_projection
            if is_linear or isinstance(owner, Experts):
                owner.matmul = matmul
                owner.operations = [*owner.operations, (PRODUCT,)]
