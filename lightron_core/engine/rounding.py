"""Weights in the precision of the activations: one copy for all passes of a step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
    weights = list(weights)
    for weight in weights:
        vars(weight)["_rounded"] = {}
    try:
        yield
    finally:
        for weight in weights:
            vars(weight).pop("_rounded", None)
