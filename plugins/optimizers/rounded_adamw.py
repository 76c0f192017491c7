"""What the forms of AdamW share that keep their moments in fewer bits.

Their random bits are a hash of the value and the update's number. So copies of a weight stay equal,
and a resume repeats them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightron_core.api.kernels import Kernel, Operation, fused
from lightron_core.api.learning import Update
from lightron_core.api.parallel import Context
from lightron_plugins.optimizers.adamw import AdamW

_WIDTH = 128  # the kernel sees rows of this many elements, so that it can load them as vectors
_PIECE = 2**18  # elements that the plain form holds in fp32 at once
Moments = tuple[Tensor, Tensor]


def random_bits(x: Tensor, salt: Tensor) -> Tensor:
    """16 for each fp32 value."""
    mixed = (x.view(torch.int32) ^ salt) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    return (mixed >> 16) & 0xFFFF


def move_weight(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, factors: Tensor
) -> Moments:
    """AdamW's update in fp32. It returns the new moments."""
    beta1, beta2, eps, kept, step_size, correction = (factors[n] for n in range(6))
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient * gradient
    weight.copy_(kept * weight - step_size * mean / (square.sqrt() / correction + eps))
    return mean, square


def step_operation(
    name: str,
    step: Callable[..., None],
    some_state: Callable[[Any, tuple[int, int]], Moments],
    decode: Callable[[Tensor, Tensor], Moments],
) -> Operation:
    """`step(weight, gradient, mean, square, factors, salt)` changes them in place."""

    def in_pieces(*arguments: Tensor) -> None:
        *tensors, factors, salt = arguments
        for pieces in zip(*(each.view(-1).split(_PIECE) for each in tensors), strict=True):
            step(*pieces, factors, salt)

    def exercise(implementation: Any, random: Any) -> list[Tensor]:
        weight, gradient = random(3, _WIDTH).float(), random(3, _WIDTH).float()
        state = some_state(random, (3, _WIDTH))
        factors = weight.new_tensor([0.8, 0.7, 0.1, 0.9, 2.0, 0.5])
        implementation(weight, gradient, *state, factors, weight.new_tensor(7, dtype=torch.int32))
        return [weight, *decode(*state)]

    return Operation(name, in_pieces, [Kernel("Inductor", lambda _: fused(step))], exercise)


class RoundedAdamW(AdamW):
    inexact = True
    step: ClassVar[Operation]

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
        step = self.step.on(torch.empty(0, dtype=torch.bfloat16, device=device))
        salt = torch.tensor(count * 0x9E3779B1 % 2**31, dtype=torch.int32, device=device)
        for each, factors in zip(updates, torch.tensor(rows, device=device), strict=True):
            width = 1 if each.weight.numel() % _WIDTH else _WIDTH
            tensors = each.weight, each.gradient.contiguous(), *each.state.values()
            step(*(x.view(-1, width) for x in tensors), factors, salt)
