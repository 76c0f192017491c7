"""AdamW whose two moments are kept in bf16: 4 bytes a parameter instead of 8.

The update is computed in fp32, and weights stay in fp32. Rounded to the nearest, a moment would
never take in a change below 1/512 of its size, so it is rounded up or down at random, without bias.
The random bits are a hash of the value and the update's number. So copies of a weight stay equal,
and a resume repeats them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.kernels import Kernel, Operation, fused
from lightron_core.api.learning import Update
from lightron_core.api.parallel import Context
from lightron_plugins.optimizers.adamw import AdamW

_WIDTH = 128  # the kernel sees rows of this many elements, so that it can load them as vectors
_PIECE = 2**18  # elements that the plain form holds in fp32 at once


def round_at_random(x: Tensor, salt: Tensor) -> Tensor:
    """fp32 as one of its two neighbours in bf16, with the nearer one likelier."""
    bits = x.view(torch.int32)
    mixed = (bits ^ salt) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    noise = (mixed >> 16) & 0xFFFF
    return ((bits + noise) & -0x10000).view(torch.float32).bfloat16()


def _step(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, factors: Tensor, salt: Tensor
) -> None:
    beta1, beta2, eps, kept, step_size, correction = (factors[n] for n in range(6))
    new_mean = beta1 * mean.float() + (1 - beta1) * gradient
    new_square = beta2 * square.float() + (1 - beta2) * gradient * gradient
    weight.copy_(kept * weight - step_size * new_mean / (new_square.sqrt() / correction + eps))
    mean.copy_(round_at_random(new_mean, salt))
    square.copy_(round_at_random(new_square, salt))


def _step_in_pieces(*arguments: Tensor) -> None:
    *tensors, factors, salt = arguments
    for weight, gradient, mean, square in zip(
        *(each.view(-1).split(_PIECE) for each in tensors), strict=True
    ):
        _step(weight, gradient, mean, square, factors, salt)


def _exercise(step: Any, random: Any) -> list[Tensor]:
    weight, gradient = random(3, _WIDTH).float(), random(3, _WIDTH).float()
    mean, square = random(3, _WIDTH), random(3, _WIDTH).abs()
    factors = weight.new_tensor([0.8, 0.7, 0.1, 0.9, 2.0, 0.5])
    step(weight, gradient, mean, square, factors, weight.new_tensor(7, dtype=torch.int32))
    return [weight, mean, square]


STEP = Operation("AdamW", _step_in_pieces, [Kernel("Inductor", lambda _: fused(_step))], _exercise)


class AdamWBf16(AdamW):
    """AdamW with its moments in bf16, rounded stochastically. It is inexact."""

    inexact = True
    stored_state_dtype = torch.bfloat16
    kernel_operations = ((STEP,),)

    def update(self, ctx: Context, updates: Sequence[Update], count: int) -> None:
        if ctx.dtype == torch.float64:
            super().update(ctx, updates, count)
            return
        if not (updates := [each for each in updates if each.weight.numel()]):
            return
        (beta1, beta2), eps = ctx.config.training.betas, ctx.config.training.eps
        first, second = 1 - beta1**count, math.sqrt(1 - beta2**count)
        rates = [(each.learning_rate, each.weight_decay) for each in updates]
        rows = [
            [beta1, beta2, eps, 1 - rate * decay, rate / first, second] for rate, decay in rates
        ]
        device = updates[0].weight.device
        salt = torch.tensor(count * 0x9E3779B1 % 2**31, dtype=torch.int32, device=device)
        for each, factors in zip(updates, torch.tensor(rows, device=device), strict=True):
            width = 1 if each.weight.numel() % _WIDTH else _WIDTH
            weight, gradient, mean, square = (
                x.view(-1, width)
                for x in (each.weight, each.gradient.contiguous(), *each.state.values())
            )
            STEP.on(mean)(weight, gradient, mean, square, factors, salt)
