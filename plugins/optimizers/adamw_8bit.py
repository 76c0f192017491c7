"""AdamW whose two moments take one byte each: 2 bytes a parameter instead of 8.

Other 8-bit optimizers give each block of neighbours a scale, which ties the state to how a tensor
is cut. Here every element stands alone, so the state resumes on any layout:

- The second moment is kept by its logarithm: 255 levels, whose roots run from 2^-32 to 2^4.
- The first is kept as a multiple of the second's root, which Adam bounds. Its levels are squares,
  so that they lie closest around zero.

The update is computed in fp32, and weights stay in fp32. Both are rounded up or down at random,
without bias, since small changes would otherwise never count.
"""

from typing import Any

import torch
from torch import Tensor

from lightron_core.api.parallel import Context, Role
from lightron_plugins.optimizers.rounded_adamw import (
    RoundedAdamW,
    move_weight,
    random_bits,
    step_operation,
)

_LEAST, _MOST = -64, 8  # of the second moment's logarithm to base 2
_SPACING = (_MOST - _LEAST) / 254
_LARGEST_RATIO = 8  # with betas of 0.9 and 0.999, it cannot pass 7.3
_RATIO_UNIT = _LARGEST_RATIO / 127**2


def _square_at(code: Tensor) -> Tensor:
    return torch.where(code > 0, torch.exp2(_LEAST + (code - 1) * _SPACING), 0)


def _ratio_at(code: Tensor) -> Tensor:
    return code * code.abs() * _RATIO_UNIT


def decode(mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    """The two moments in fp32."""
    second = _square_at(square.float())
    return _ratio_at(mean.view(torch.int8).float()) * second.sqrt(), second


def _code_at_random(x: Tensor, below: Tensor, level: Any, salt: Tensor) -> Tensor:
    """`below` or the next code, so that the level is `x` on average."""
    low, high = level(below), level(below + 1)
    return below + (random_bits(x, salt) * (high - low) < (x - low) * 0x10000)


def _step(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, factors: Tensor, salt: Tensor
) -> None:
    first, second = move_weight(weight, gradient, *decode(mean, square), factors)
    below = ((second.log2() - _LEAST) / _SPACING + 1).floor().clamp(0, 254)
    square_code = _code_at_random(second, below, _square_at, salt)
    ratio = first / _square_at(square_code).sqrt().clamp(min=2.0 ** (_LEAST / 2))
    size = ratio.abs()
    below = (size / _RATIO_UNIT).sqrt().floor().clamp(max=126)
    mean_code = _code_at_random(size, below, _ratio_at, salt) * ratio.sign()
    mean.copy_(mean_code.to(torch.int8).view(torch.uint8))
    square.copy_(square_code)


def _some_state(random: Any, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    mean, square = (random(*shape).float().abs() * 20 for _ in range(2))
    return mean.to(torch.uint8), (square + 150).clamp(max=255).to(torch.uint8)


class AdamW8Bit(RoundedAdamW):
    """AdamW with its moments in 8 bits each, rounded stochastically. It is inexact."""

    stored_state_dtype = torch.uint8
    step = step_operation("8-bit AdamW", _step, _some_state, decode)
    kernel_operations = ((step,),)

    def set_up(self, ctx: Context) -> None:
        if any(entry.axes(Role.DIVERGED) for entry in ctx.ledger):
            raise self.error("its state cannot be averaged over replicas that differ. Use adamw.")

    def state_names(self, entry: Any) -> tuple[str, str]:
        return "mean_codes", "square_codes"
