"""Activation functions by transformers' names, and the gating activation(gate) * up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightron_core.model.kernels import Operation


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


def _gate(name: str, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[name].function(gate).mul_(up)


def _gate_backward(name: str, gate: Tensor, up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    activation = ACTIVATIONS[name]
    return activation.backward(gradient * up, gate), activation.function(gate).mul_(gradient)


def _exercise(passes: Any, random: Any, name: str) -> list[Tensor]:
    forward, backward = passes
    gate = random(37, 72)
    up = random(37, 72)
    return [forward(name, gate, up), *backward(name, gate, up, random(37, 72))]


GATING = Operation("gating", (_gate, _gate_backward), [], _exercise)


class _Gated(torch.autograd.Function):
    """Computes the activation again in backward, and so saves a quarter of an MLP's memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        forward, ctx.gradients = GATING.on(gate, name)
        ctx.name_of_activation = name
        return forward(name, gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.gradients(ctx.name_of_activation, *ctx.saved_tensors, gradient), None


def activate(name: str, x: Tensor, times: Tensor | None = None) -> Tensor:
    """The activation `name` of `x`, multiplied by `times` if that is given."""
    if times is None:
        return ACTIVATIONS[name].function(x)
    if torch.compiler.is_compiling():
        return ACTIVATIONS[name].function(x) * times
    if not torch.is_grad_enabled():
        return GATING.on(x, name)[0](name, x, times)
    return _Gated.apply(x, times, name)
