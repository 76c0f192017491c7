"""Weights in the precision of the activations: frozen ones for good, others for one step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightron_core.engine.context import Context
from lightron_core.engine.plugin import Trait


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, for a backward pass that is written out."""
    copies = vars(weight).get("_rounded")
    if copies is None or weight.dtype == dtype:
        return weight.to(dtype)
    if dtype not in copies:
        copies[dtype] = weight.detach().to(dtype)
    return copies[dtype]


@contextmanager
def keeping_rounded_copies(weights: Iterable[Tensor]) -> Iterator[None]:
    """Within this, `rounded` converts each of `weights` once. They must not change meanwhile."""
    weights = [each for each in weights if "_rounded" not in vars(each)]  # calls may be nested
    for weight in weights:
        vars(weight)["_rounded"] = {}
    try:
        yield
    finally:
        for weight in weights:
            vars(weight).pop("_rounded", None)


def settle_parameters(ctx: Context) -> None:
    """Between plugins: follow what the last one replaced, froze or unfroze."""
    ctx.ledger.follow_replacements()
    # A frozen matrix needs no fp32 copy, if whatever shards it can take several dtypes.
    sharders = (p for p in ctx.stack.plugins if Trait.SHARDS_STATE in p.does)
    may_narrow = ctx.dtype == torch.bfloat16 and all(p.reads_declarations for p in sharders)
    for entry in ctx.ledger:
        parameter = entry.parameter
        if ctx.is_second_model:
            parameter.requires_grad_(False)
        if may_narrow and not (entry.view or entry.codec) and len(entry.shape) > 1:
            dtype = torch.float32 if entry.trainable else ctx.dtype
            if parameter.dtype != dtype and isinstance(parameter, nn.Parameter):
                entry.assign(nn.Parameter(parameter.to(dtype), entry.trainable))
