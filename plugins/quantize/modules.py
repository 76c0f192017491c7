"""Has a module dequantise its matrix for each product, and keep no copy for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightron_core.api.family import Experts, Linear
from lightron_core.api.parallel import Entry, Plugin, seams

Decode = Callable[[Tensor, torch.dtype], Tensor]


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's projections keep their weight as [inputs, outputs]."""
    return type(module).__name__ == "Conv1D"


def is_matrix(entry: Entry) -> bool:
    """A projection's weight, or stacked experts' matrices: ours, or those of transformers."""
    owner = entry.owner
    if len(entry.homes) > 1 or not isinstance(entry.parameter, nn.Parameter):
        return False
    if type(owner).forward in (Linear.forward, nn.Linear.forward) or _is_conv1d(owner):
        return len(entry.shape) == 2
    has_experts = isinstance(owner, Experts) or type(owner).__name__.endswith("Experts")
    return has_experts and len(entry.shape) == 3


def decode_in(entry: Entry, dtype: torch.dtype, plugin: Plugin, decode: Decode) -> None:
    owner, attribute = entry.homes[0]
    if isinstance(owner, Linear | Experts):
        seams.decoders.replace(owner, {**owner.decoders, attribute: decode}, by=plugin)
    elif len(entry.shape) == 2:
        seams.forward.replace(owner, partial(_their_projection, owner, decode, dtype), by=plugin)
    elif decoders := vars(owner).get("decoders"):
        decoders[attribute] = decode
    else:
        vars(owner)["decoders"] = {attribute: decode}
        seams.forward.wrap(owner, partial(_their_experts, owner, dtype), by=plugin)


class _Product(torch.autograd.Function):
    """x @ matrix().T"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Callable[[], Tensor]) -> Tensor:
        ctx.matrix = matrix
        return F.linear(x, matrix()).detach()  # autograd lets no caller change a view in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.matrix(), None


def _their_projection(module: Any, decode: Decode, dtype: torch.dtype, x: Tensor) -> Tensor:
    stored = module.weight

    def matrix() -> Tensor:
        return decode(stored, dtype).T if _is_conv1d(module) else decode(stored, dtype)

    y = _Product.apply(x.to(dtype), matrix)
    return y if module.bias is None else y + module.bias.to(dtype)


def _their_experts(
    module: Any, dtype: torch.dtype, forward: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    """transformers' code reads the matrices as attributes, so all of it runs again in backward."""

    def run(*positional: Any) -> Any:
        decoded = {name: each(getattr(module, name), dtype) for name, each in decoders.items()}
        vars(module).update(decoded)  # these are found before the parameters
        try:
            return forward(*positional, **named)
        finally:
            for name in decoded:
                del vars(module)[name]

    decoders = module.decoders
    if not torch.is_grad_enabled():
        return run(*arguments)
    return checkpoint(run, *arguments, use_reentrant=False)
