"""Matmuls in fp8, for the projections in layers and for experts.

In each product, every row of the left factor and every column of the right is scaled to fill the
range of e4m3, and rounded. The sums are in fp32. Weights, gradients and the optimizer keep their
precision, and so do the embedding, the head, routers, and matrices narrower than 16. So do the
products that give experts' weight gradients: in fp8, each would need a multiple of 16 tokens.

Scales come from what a rank holds, so the result depends on the layout: the plugin is inexact.
Without fp8 hardware it rounds alike and multiplies as usual, which shows the effect on the loss.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.api.family import Decoder, ExpertGroups, Experts, Layer, Linear, at_least_fp32
from lightron_core.api.kernels import Kernel, Operation, fused
from lightron_core.api.parallel import Context, Plugin, Summary, Trait, hookimpl, seams
from lightron_plugins.fp8.torch_private import scaled_grouped_matmul, scaled_matmul

_FORMAT = torch.float8_e4m3fn
_STEP = 16  # the kernel takes multiples of this, in the sum's length and the result's width


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `x` in fp8, and for each the factor that restores its size."""
    exact = x.to(at_least_fp32(x.dtype))
    scales = exact.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(_FORMAT).max
    return (exact / scales).to(_FORMAT).contiguous(), scales


def _simulated(left: Tensor, right: Tensor) -> Tensor:
    rows, row_scales = quantise(left)
    columns, column_scales = quantise(right.T)
    product = rows.to(row_scales.dtype) @ columns.to(row_scales.dtype).T
    return product.mul_(row_scales).mul_(column_scales.T).to(left.dtype)


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """It keeps the order in memory, by which `fused` tells the tokens from the width."""
    if not rows and not columns:
        return x
    if x.stride(0) < x.stride(1):
        return F.pad(x.T, (0, rows, 0, columns)).T
    return F.pad(x, (0, columns, 0, rows))


def _scaled(quantise: Any, left: Tensor, right: Tensor) -> Tensor:
    depth, width = right.shape
    left = _padded(left, 0, -depth % _STEP)
    right = _padded(right, -depth % _STEP, -width % _STEP)
    rows, row_scales = quantise(left)
    columns, column_scales = quantise(right.T)
    product = scaled_matmul(rows, columns.T, row_scales, column_scales.T, out_dtype=left.dtype)
    return product[:, :width]


def _load(device: torch.device) -> Any:
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    return partial(_scaled, fused(quantise)) if has_fp8 else None


def _exercise(multiply: Any, random: Any) -> list[Tensor]:
    x, weight, gradient = random(37, 48), random(40, 48), random(37, 40)
    return [multiply(x, weight.T), multiply(gradient, weight), multiply(gradient.T, x)]


PRODUCT = Operation("fp8 products", _simulated, [Kernel("scaled matmul", _load)], _exercise)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if not left.numel():
        return left @ right
    product = PRODUCT.on(left)(left.flatten(0, -2), right)
    return product if left.ndim == 2 else product.unflatten(0, left.shape[:-1]).detach()


def _simulated_for_experts(groups: ExpertGroups, x: Tensor, matrices: Tensor) -> Tensor:
    def restored(values: Tensor) -> Tensor:
        rounded, scales = quantise(values)
        return (rounded.to(scales.dtype) * scales).to(values.dtype)

    return groups.multiply(restored(x), restored(matrices.mT).mT)


def _scaled_for_experts(quantise: Any, groups: ExpertGroups, x: Tensor, matrices: Tensor) -> Tensor:
    rows, row_scales = quantise(x)
    columns, column_scales = quantise(matrices.mT)
    scales = row_scales.squeeze(-1), column_scales.squeeze(-1)
    return scaled_grouped_matmul(rows, columns.mT, *scales, groups.ends, out_dtype=x.dtype)


def _load_for_experts(device: torch.device) -> Any:
    """Other cards have no grouped matmul with a scale for each row."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return partial(_scaled_for_experts, fused(quantise)) if is_hopper else None


def _exercise_experts(multiply: Any, random: Any) -> list[Tensor]:
    x, weight, gradient = random(40, 48), random(4, 32, 48), random(40, 32)
    groups = ExpertGroups(torch.tensor([3, 0, 36, 1], device=x.device), x, [weight])
    return [multiply(groups, x, weight.mT), multiply(groups, gradient, weight)]


GROUPED_PRODUCT = Operation(
    "fp8 experts",
    _simulated_for_experts,
    [Kernel("scaled grouped matmul", _load_for_experts)],
    _exercise_experts,
)


def grouped_matmul(groups: ExpertGroups, x: Tensor, matrices: Tensor) -> Tensor:
    fits_kernel = len(x) > 0 and all(size % _STEP == 0 for size in matrices.shape[1:])
    return (GROUPED_PRODUCT.on(x) if fits_kernel else _simulated_for_experts)(groups, x, matrices)


class Fp8(Plugin):
    """Multiply in fp8 in layers' projections and experts. It is inexact."""

    inexact = True
    does = (Trait.ROUNDS_FORWARD,)
    needs_seams = True
    reads_declarations = True
    handles_shared_prompts = True

    @hookimpl
    def wrap_model(self, ctx: Context, model: Decoder) -> None:
        for entry in ctx.ledger.held():
            owner: Any = entry.owner
            is_wide = len(entry.shape) > 1 and min(entry.shape[-2:]) >= _STEP
            is_projection = entry.inside(Layer) and not {"scores", "rank"} & set(entry.dims)
            if isinstance(owner, Linear) and is_wide and is_projection:
                seams.matmul.replace(owner, matmul, by=self)
                owner.operations = [*owner.operations, (PRODUCT,)]
            elif isinstance(owner, Experts):
                seams.grouped_matmul.replace(owner, grouped_matmul, by=self)
                owner.operations = [*owner.operations, (GROUPED_PRODUCT,)]

    def summarise_set_up(self) -> Summary:
        return Summary(work_factor=6667 / 8532)  # torchtitan's speed on an 8B, without and with
