"""AdamW whose two moments are kept in bf16: 4 bytes a parameter instead of 8.

The update is computed in fp32, and weights stay in fp32. Rounded to the nearest, a moment would
never take in a change below 1/512 of its size, so it is rounded up or down at random, without bias.
"""

import torch
from torch import Tensor

from lightron_plugins.optimizers.rounded_adamw import (
    RoundedAdamW,
    move_weight,
    random_bits,
    step_operation,
)


def round_at_random(x: Tensor, salt: Tensor) -> Tensor:
    """fp32 as one of its two neighbours in bf16, with the nearer one likelier."""
    return ((x.view(torch.int32) + random_bits(x, salt)) & -0x10000).view(torch.float32).bfloat16()


def _step(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, factors: Tensor, salt: Tensor
) -> None:
    first, second = move_weight(weight, gradient, mean.float(), square.float(), factors)
    mean.copy_(round_at_random(first, salt))
    square.copy_(round_at_random(second, salt))


STEP = step_operation(
    "AdamW",
    _step,
    some_state=lambda random, shape: (random(*shape), random(*shape).abs()),
    decode=lambda mean, square: (mean, square),
)


class AdamWBf16(RoundedAdamW):
    """AdamW with its moments in bf16, rounded stochastically. It is inexact."""

    stored_state_dtype = torch.bfloat16
    step = STEP
    kernel_operations = ((STEP,),)
