"""Differentiable collectives. Each is one of a pair, and its backward pass is the other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightron_core.engine.group import Group
from lightron_core.engine.layout import even_share
from lightron_core.engine.opaque import opaque

Move = Callable[[Tensor], Tensor]


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Move, back: Move) -> Tensor:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


@torch.compiler.disable  # traced hook dispatch silently loses gradients
def _apply(tensor: Tensor, group: Group, there: Move, back: Move) -> Tensor:
    return tensor if group.size == 1 else _Pair.apply(tensor, there, back)


def _sum(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    group.all_reduce(total, "activation").wait()
    return total


def _gather(tensor: Tensor, group: Group, dim: int) -> Tensor:
    parts = tensor.new_empty(group.size, *tensor.shape)
    group.all_gather(parts, tensor, "activation").wait()
    return parts.movedim(0, dim).flatten(dim, dim + 1)


def _scatter_sum(tensor: Tensor, group: Group, dim: int) -> Tensor:
    parts = tensor.unflatten(dim, (group.size, tensor.shape[dim] // group.size)).movedim(dim, 0)
    own = tensor.new_empty(parts.shape[1:])
    group.reduce_scatter(own, parts, "activation").wait()
    return own


def _all_to_all(tensor: Tensor, group: Group, send: Sequence[int], take: Sequence[int]) -> Tensor:
    width = math.prod(tensor.shape[1:])
    result = tensor.new_empty(sum(take), *tensor.shape[1:])
    splits = [n * width for n in take], [n * width for n in send]
    group.all_to_all(result, tensor, *splits, "activation").wait()
    return result


def _same(tensor: Tensor, *_: object) -> Tensor:
    return tensor


def _resized(tensor: Tensor, dim: int, size: int) -> Tensor:
    return tensor.new_empty(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])


@opaque(like=_same)
def _copy_to(tensor: Tensor, group: Group) -> Tensor:
    return _apply(tensor, group, lambda x: x.view_as(x), lambda g: _sum(g, group))


@opaque(like=_same)
def _all_reduce(tensor: Tensor, group: Group) -> Tensor:
    return _apply(tensor, group, lambda x: _sum(x, group), lambda g: g)


@opaque(like=lambda tensor, group, dim, _: _resized(tensor, dim, tensor.shape[dim] * group.size))
def _all_gather(tensor: Tensor, group: Group, dim: int, repeated: bool) -> Tensor:
    def back(gradient: Tensor) -> Tensor:
        if repeated:
            return gradient.chunk(group.size, dim)[group.index]
        return _scatter_sum(gradient, group, dim)

    return _apply(tensor, group, lambda x: _gather(x, group, dim), back)


@opaque(like=lambda tensor, group, dim: _resized(tensor, dim, tensor.shape[dim] // group.size))
def _reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    return _apply(
        tensor, group, lambda x: _scatter_sum(x, group, dim), lambda g: _gather(g, group, dim)
    )


def copy_to(tensor: Tensor, group: Group) -> Tensor:
    """Hand a tensor that all ranks share to work that they split: its gradients are summed."""
    return _copy_to(tensor, group)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """Sum the ranks' partial results, for work that they all repeat."""
    return _all_reduce(tensor, group)


def all_gather(tensor: Tensor, group: Group, dim: int, *, repeated: bool = False) -> Tensor:
    """Join equal parts along `dim` (from 0), for work that the ranks split or, else, all repeat."""
    return _all_gather(tensor, group, dim, repeated)


def reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """Sum the ranks' partial results, and keep this rank's equal part along `dim` (from 0)."""
    return _reduce_scatter(tensor, group, dim)


def all_to_all(tensor: Tensor, group: Group, send: Sequence[int], take: Sequence[int]) -> Tensor:
    """Send `send[i]` slices of the first dimension to rank i, and take `take[i]` from it."""
    return _apply(
        tensor,
        group,
        lambda x: _all_to_all(x, group, send, take),
        lambda g: _all_to_all(g, group, take, send),
    )


def redistribute(tensor: Tensor, group: Group, split: int, join: int, joined_size: int) -> Tensor:
    """From a rank's part along `join` to its part along `split`. Parts are as in `even_share`."""
    parts = tensor.tensor_split(group.size, split)
    own = list(parts[group.index].shape)
    shapes = [
        [*own[:join], len(even_share(joined_size, group.size, rank)), *own[join + 1 :]]
        for rank in range(group.size)
    ]
    send, take = [part.numel() for part in parts], [math.prod(shape) for shape in shapes]
    taken = all_to_all(torch.cat([part.flatten() for part in parts]), group, send, take).split(take)
    return torch.cat([part.view(shape) for part, shape in zip(taken, shapes, strict=True)], join)
