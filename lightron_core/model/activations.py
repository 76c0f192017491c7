"""Activation functions by transformers' names, and the gating activation(gate) * up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """From the output's gradient, which it may overwrite, and the input."""


def _gelu(approximate: str) -> Activation:
    return Activation(
        lambda x: F.gelu(x, approximate=approximate),
        lambda g, x: torch.ops.aten.gelu_backward(g, x, approximate=approximate, grad_input=g),
    )


ACTIVATIONS = {
    **dict.fromkeys(
        ["silu", "swish"],
        Activation(F.silu, lambda g, x: torch.ops.aten.silu_backward(g, x, grad_input=g)),
    ),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], _gelu("tanh")),
    "gelu": _gelu("none"),
    "relu": Activation(F.relu, lambda g, x: g.mul_(x > 0)),
    "relu2": Activation(lambda x: F.relu(x).square(), lambda g, x: g.mul_(F.relu(x)).mul_(2)),
}


class _Gated(torch.autograd.Function):
    """Computes the activation again in backward, and so saves a quarter of an MLP's memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return activation.function(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        gate_gradient = ctx.activation.backward(gradient * up, gate)
        return gate_gradient, ctx.activation.function(gate).mul_(gradient), None


def activate(name: str, x: Tensor, times: Tensor | None = None) -> Tensor:
    """The activation `name` of `x`, multiplied by `times` if that is given."""
    activation = ACTIVATIONS[name]
    if times is None:
        return activation.function(x)
    if torch.compiler.is_compiling():
        return activation.function(x) * times
    return _Gated.apply(x, times, activation)
