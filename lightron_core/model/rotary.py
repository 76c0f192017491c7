"""Rotary position embeddings, in transformers' layout: a head's two halves form the pairs."""

from typing import Any

import torch
from torch import Tensor, nn

from lightron_core.model.kernels import Operation
from lightron_core.model.precision import at_least_fp32
from lightron_core.model.spec import Unsupported

Phases = tuple[Tensor, Tensor]
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


class Rotary(nn.Module):
    frequencies: Tensor

    def __init__(self, config: Any, width: int, layer_type: str | None = None) -> None:
        """`width` is the part of a head that turns. `layer_type` picks one of several settings."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        super().__init__()
        rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if rope["rope_type"] not in ROPE_TYPES:
            raise Unsupported.key(
                config, "rope_parameters", f"a rope_type among {', '.join(ROPE_TYPES)}"
            )
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
            frequencies = 1 / rope["rope_theta"] ** exponents
            self.gain = 1.0
        else:
            compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
            frequencies, self.gain = compute(config, layer_type=layer_type)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Phases:
        """The cosines and sines, each [rows, length, 1, head_dim / 2]."""
        angles = self.by_frequency(positions) * self.frequencies.to(at_least_fp32(dtype))
        return (angles.cos() * self.gain).to(dtype), (angles.sin() * self.gain).to(dtype)

    def by_frequency(self, positions: Tensor) -> Tensor:
        """[rows, length, 1, 1], or with a position for each frequency."""
        return positions[..., None, None]


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    halves = x.unflatten(-1, (2, x.shape[-1] // 2))
    turned = halves * cos.unsqueeze(-2)
    turned[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-direction)
    turned[..., 1, :].addcmul_(halves[..., 0, :], sin, value=direction)
    return turned.flatten(-2)


def turn_as_formula(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """The operation `rotation` without writes in place, for a compiler."""
    first, second = x.chunk(2, dim=-1)
    sin = sin * direction
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _exercise(turn: Any, random: Any) -> list[Tensor]:
    x = random(2, 37, 3, 24)
    cos = random(2, 37, 1, 12)
    sin = random(2, 37, 1, 12)
    return [turn(x, cos, sin, direction) for direction in (1, -1)]


ROTATION = Operation("RoPE", _turn, [], _exercise)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the rotation back, so nothing of `x` is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return ROTATION.on(x)(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return ROTATION.on(gradient)(gradient, cos, sin, -1), None, None


def rotate(x: Tensor, phases: Phases | None) -> Tensor:
    """Rotate as much of each head as `phases` cover. `x` is [rows, length, heads, head_dim]."""
    if phases is None:
        return x
    if (width := 2 * phases[0].shape[-1]) < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], phases), x[..., width:]], dim=-1)
    if torch.compiler.is_compiling():
        return turn_as_formula(x, *phases, 1)
    if not torch.is_grad_enabled():
        return ROTATION.on(x)(x, *phases, 1)
    return _Rotate.apply(x, *phases)
